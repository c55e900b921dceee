"""A recording stand-in for the calls that a feed makes to CUDA. Its GPU memory is the host's."""

import contextlib
import ctypes
import mmap
import threading
from pathlib import Path

import torch

from actfeed._torch import opening

DEVICE = torch.device("cuda", 1)
OUT_OF_MEMORY = 2


class FakeCuda:
    """It adds to `faults` whatever real CUDA would punish, often in silence."""

    def __init__(self, monkeypatch):
        self.faults = []
        self.live = {}
        """The size and the inode of each region that is registered, by its address."""
        self.registered = []
        """What each region was a mapping of."""
        self.host_copies = self.direct_copies = self.calls = 0
        self.allowed = float("inf")
        """How many registrations succeed."""
        self.unregisters = True
        self.stale = False
        """Whether the GPU goes on seeing what it first saw in a registered region."""
        self._first_seen = {}
        self._copying = set()
        self._thread = threading.local()
        self._lock = threading.RLock()
        real_to = torch.Tensor.to

        def to(tensor, *arguments, **options):
            if arguments and arguments[0] == DEVICE:
                return real_to(self._copy(tensor, **options), "cpu", *arguments[1:])
            return real_to(tensor, *arguments, **options)

        monkeypatch.setattr(opening, "checked_device", lambda _: DEVICE)
        monkeypatch.setattr(torch.Tensor, "to", to)
        monkeypatch.setattr(torch.Tensor, "is_pinned", lambda t: self._is_pinned(t))
        monkeypatch.setattr(torch.Tensor, "pin_memory", lambda t: self._pin_memory(t))
        monkeypatch.setattr(torch.cuda, "device", self._on_device)
        monkeypatch.setattr(torch.cuda, "stream", lambda _: contextlib.nullcontext())
        monkeypatch.setattr(torch.cuda, "CudaError", lambda code: f"error {code}")
        for name in ("cudart", "Stream", "current_stream"):
            monkeypatch.setattr(torch.cuda, name, lambda *_: self)

    def cudaHostRegister(self, address, size, flags):
        with self._called():
            if len(self.registered) >= self.allowed:
                self._thread.error = True
                return OUT_OF_MEMORY
            mode, inode, name = _mapping(address)
            self._require(address % mmap.PAGESIZE == size % mmap.PAGESIZE == 0, "part of a page")
            self._require(mode == "rw-s", "a fork could move these pages")
            self._require(address not in self.live, "registered twice")
            self.live[address] = size, inode
            self.registered.append("ring" if "actfeed-ring" in name else "buffer")
            ctypes.string_at(address, size)  # Pinning brings in every page.
            return 0

    def cudaHostUnregister(self, address):
        with self._called():
            size, inode = self.live[address]
            copying = any(address <= at < address + size for at in self._copying)
            self._require(_mapping(address)[1] == inode, "unmapped while registered")
            self._require(is_resident(address, size), "pages removed while registered")
            self._require(not copying, "unregistered during a copy")
            if not self.unregisters:
                self._thread.error = True
                return 1
            del self.live[address]
            return 0

    def synchronize(self):
        with self._called():
            for address, sent in vars(self._thread).pop("copies", []):
                self._copying.discard(address)
                self._require(ctypes.string_at(address, len(sent)) == sent, "reused during a copy")

    def still_mapped(self):
        return all(_mapping(address)[1] == inode for address, (_, inode) in self.live.items())

    def _copy(self, tensor, non_blocking=False):
        with self._called():
            self._require(not vars(self._thread).get("error"), "an earlier error was left behind")
            if non_blocking and self._is_pinned(tensor):
                self.direct_copies += 1
                sent = ctypes.string_at(tensor.data_ptr(), tensor.nbytes)
                vars(self._thread).setdefault("copies", []).append((tensor.data_ptr(), sent))
                self._copying.add(tensor.data_ptr())
                if self.stale:
                    return self._first_seen.setdefault(tensor.data_ptr(), tensor.clone())
            return tensor.clone()

    def _is_pinned(self, tensor):
        with self._lock:
            start = tensor.data_ptr()
            return any(at <= start <= at + n - tensor.nbytes for at, (n, _) in self.live.items())

    def _pin_memory(self, tensor):
        with self._called():
            if self._is_pinned(tensor):
                return tensor
            self.host_copies += bool(tensor.numel())
            return tensor.clone()

    @contextlib.contextmanager
    def _on_device(self, device):
        before, self._thread.device = vars(self._thread).get("device"), device
        try:
            yield
        finally:
            self._thread.device = before

    def _called(self):
        self.calls += 1
        self._require(vars(self._thread).get("device") == DEVICE, "opened a context on GPU 0")
        return self._lock

    def _require(self, condition, fault):
        if not condition:
            self.faults.append(fault)


def _mapping(address):
    for line in Path("/proc/self/maps").read_text().splitlines():
        span, mode, _, _, inode, *name = line.split()
        start, stop = (int(each, 16) for each in span.split("-"))
        if start <= address < stop:
            return mode, inode, " ".join(name)
    return None, None, ""


def is_resident(address, size):
    pages = ctypes.create_string_buffer(size // mmap.PAGESIZE)
    failed = ctypes.CDLL(None).mincore(ctypes.c_void_p(address), ctypes.c_size_t(size), pages)
    return not failed and all(page & 1 for page in pages.raw)
