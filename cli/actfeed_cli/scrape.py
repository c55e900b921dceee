"""Reads a daemon's `/metrics`."""

import http.client
import time
import urllib.request
from collections import defaultdict
from dataclasses import dataclass

from prometheus_client.parser import text_string_to_metric_families

from actfeed_proto.errors import UnavailableError

_TIMEOUT_SECONDS = 10
_MAX_BYTES = 64 << 20

Series = tuple[str, frozenset[tuple[str, str]]]


@dataclass(frozen=True)
class Scrape:
    """The value of each series at one moment."""

    at: float
    values: dict[Series, float]

    def since(self, before: "Scrape") -> "Scrape":
        """Each counter's rate a second. One that fell has started again from 0."""
        rates = {}
        for series, value in self.values.items():
            old = before.values.get(series, 0.0)
            rates[series] = (value - old if value >= old else value) / (self.at - before.at)
        return Scrape(self.at, rates)

    def by(self, name: str, *labels: str) -> defaultdict[tuple[str, ...], float]:
        """The sums of a metric's series, for each combination of these labels."""
        sums = defaultdict[tuple[str, ...], float](float)
        for (metric, pairs), value in self.values.items():
            if metric == name:
                sums[tuple(dict(pairs).get(label, "") for label in labels)] += value
        return sums


def scrape(address: str) -> Scrape:
    """`address` is HOST:PORT, or an http or https URL."""
    url = address if address.startswith(("http://", "https://")) else f"http://{address}"
    url = url.rstrip("/").removesuffix("/metrics") + "/metrics"
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    remedy = "give the address that `actfeed serve` has as --metrics, such as 127.0.0.1:7441"
    try:
        with opener.open(url, timeout=_TIMEOUT_SECONDS) as response:
            text, at = response.read(_MAX_BYTES).decode(), time.monotonic()
        values = {
            (sample.name, frozenset(sample.labels.items())): sample.value
            for family in text_string_to_metric_families(text)
            for sample in family.samples
        }
    except (OSError, ValueError, http.client.HTTPException) as error:
        cause = getattr(error, "reason", error)
        reason = str(cause)[:100]
        if isinstance(cause, ConnectionRefusedError):
            remedy = f"start a daemon, or {remedy}"
        elif type(cause) is http.client.BadStatusLine:
            reason = "it does not speak HTTP/1, so it may be the daemon's --listen address"
        raise UnavailableError(f"cannot read metrics at {url} ({reason}); {remedy}") from error
    if ("actfeed_memory_budget_bytes", frozenset()) not in values:
        raise UnavailableError(f"{url} is not an actfeed daemon's; {remedy}")
    return Scrape(at, values)
