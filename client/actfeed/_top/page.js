// The data is `Contents` of pages.py. Its text reaches the page only as text nodes.

const BINS_IN_A_DECADE = 8;
const FEATURES_AT_ONCE = 20;

const find = (selector) => document.querySelector(selector);
const percent = (share) => `${Number((100 * share).toPrecision(3))}%`;
const counted = (count) => `${count.toLocaleString("en")} feature${count === 1 ? "" : "s"}`;

function element(tag, properties, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

async function unpack(base64) {
  const characters = atob(base64);
  const bytes = new Uint8Array(characters.length);
  for (let at = 0; at < bytes.length; at++) bytes[at] = characters.charCodeAt(at);
  const stream = new Blob([bytes]).stream().pipeThrough(new DecompressionStream("gzip"));
  return new Response(stream).json();
}

const data = await unpack(find("#data").textContent);
const features = data.features.map((number, at) => ({
  number,
  density: data.density[at],
  start: data.ends[at - 1] ?? 0,
  end: data.ends[at],
  score: 0,
}));
const strongest = (feature) => (feature.density ? data.values[feature.start] : 0);
const orders = {
  match: (a, b) => b.score - a.score,
  frequent: (a, b) => b.density - a.density,
  rare: (a, b) => (a.density || 2) - (b.density || 2),
  strong: (a, b) => strongest(b) - strongest(a),
};

// Bin 0 ends at 100%, and higher bins hold rarer features.
const binOf = (density) => Math.floor(-Math.log10(density) * BINS_IN_A_DECADE);
const binTop = (bin) => 10 ** (-bin / BINS_IN_A_DECADE);
const binRange = (bin) => `${percent(binTop(bin + 1))} to ${percent(binTop(bin))} of rows`;

let chosenBin = null;
let lineScores = null;
let unshown = [];
let lowered = null;

function drawHistogram() {
  const bins = features.filter((feature) => feature.density).map(({ density }) => binOf(density));
  const decades = 1 + Math.floor(bins.reduce((a, b) => Math.max(a, b), 0) / BINS_IN_A_DECADE);
  const counts = Array(decades * BINS_IN_A_DECADE).fill(0);
  for (const bin of bins) counts[bin]++;
  const tallest = Math.max(1, ...counts);
  const bars = counts.map((count, bin) => {
    const title = `${counted(count)} on ${binRange(bin)}`;
    const bar = element("button", { title, disabled: !count, ariaPressed: "false" });
    bar.style.setProperty("--height", count ? `max(2px, ${(100 * count) / tallest}%)` : "0");
    bar.onclick = () => {
      chosenBin = chosenBin === bin ? null : bin;
      bars.forEach((each, at) => (each.ariaPressed = String(at === chosenBin)));
      list();
    };
    return bar;
  });
  find("#histogram").append(...bars.toReversed());
  for (let decade = decades; decade >= 0; decade--) {
    find("#axis").append(element("span", {}, percent(10 ** -decade)));
  }
  find("figcaption").textContent =
    `Features by the share of rows on which they fire. The tallest bar has ${counted(tallest)}. ` +
    "Click a bar to list only its features.";
}

// A line scores more if the match touches its highlighted token than if it is only nearby.
function scoreLines(query) {
  lowered ??= data.lines.map(([before, token, after]) => {
    const [head, middle] = [before.toLowerCase(), token.toLowerCase()];
    return [head + middle + after.toLowerCase(), head.length, head.length + middle.length];
  });
  return Float32Array.from(lowered, ([text, start, end]) => {
    if (!text.includes(query)) return 0;
    const at = text.indexOf(query, start - query.length + 1);
    return at >= 0 && at < end ? 1 : 0.01;
  });
}

function search() {
  const query = find("#search").value.toLowerCase();
  lineScores = query ? scoreLines(query) : null;
  for (const feature of features) {
    feature.score = query.trim() === String(feature.number) ? Number.MAX_VALUE : 0;
    for (let at = feature.start; lineScores && at < feature.end; at++) {
      feature.score += lineScores[data.line_numbers[at]];
    }
  }
  list();
}

function list() {
  unshown = features
    .filter((feature) => !lineScores || feature.score)
    .filter((feature) => chosenBin === null || binOf(feature.density) === chosenBin)
    .sort(orders[find("#order").value]);
  const among = chosenBin === null ? "" : ` on ${binRange(chosenBin)}`;
  find("#status").textContent = counted(unshown.length) + among;
  find("main").replaceChildren();
  showMore();
}

function showMore() {
  find("main").append(...unshown.splice(0, FEATURES_AT_ONCE).map(featureElement));
  // Observing afresh reports the end of the list again if it is still in view.
  endOfList.disconnect();
  if (unshown.length) endOfList.observe(find("#more"));
}

function featureElement(feature) {
  const rate = feature.density ? `fires on ${percent(feature.density)} of rows` : "never fired";
  const name = element("b", {}, `Feature ${feature.number}`);
  const heading = element("div", {}, name, " ", element("small", {}, rate));
  const made = element("div", { className: "feature" }, heading);
  for (let at = feature.start; at < feature.end; at++) made.append(exampleElement(feature, at));
  return made;
}

function exampleElement(feature, at) {
  const [before, token, after, where] = data.lines[data.line_numbers[at]];
  const mark = element("mark", {}, token);
  mark.style.setProperty("--strength", data.values[at] / strongest(feature));
  const text = element(
    "span",
    { className: "text", dir: "auto" },
    element("span", { className: "before" }, element("span", {}, before)),
    element("span", { className: "rest" }, mark, after),
  );
  const value = element("span", { className: "value" }, data.values[at]);
  const title = `${where}\n${before}${token}${after}`;
  const made = element("div", { className: "example", title }, value, text);
  if (lineScores && feature.score < Number.MAX_VALUE && !lineScores[data.line_numbers[at]]) {
    made.classList.add("unmatched");
  }
  return made;
}

// Only the features that have been scrolled to are built, so their number hardly matters.
const endOfList = new IntersectionObserver(([entry]) => entry.isIntersecting && showMore(), {
  rootMargin: "1000px",
});

document.title = find("h1").textContent = data.title;
find("#summary").textContent = data.summary;
find("#search").oninput = search;
find("#order").onchange = list;
drawHistogram();
search();
