"""Sends the downloads of the Hugging Face Hub and of torch.hub through envdoctor's gateway."""

import contextlib
import os
from typing import Any, List, Sequence

from ...hooks import AfterImport, wrap


def open_directly(url: str, headers: Any = ()) -> Any:
    """Open a URL without using any configured proxy."""
    import urllib.request

    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    return direct.open(urllib.request.Request(url, headers=dict(headers)))


def _refs_to(path: str) -> List[str]:
    """Return the branches, such as main, that point to this file's commit in the job's cache."""
    repository, _, rest = path.rpartition(f"{os.sep}snapshots{os.sep}")
    folder, found = os.path.join(repository, "refs"), []
    if repository and os.path.isdir(folder):
        for name in os.listdir(folder):
            with contextlib.suppress(OSError), open(os.path.join(folder, name)) as ref:
                if ref.read() == rest.partition(os.sep)[0]:
                    found.append(name)
    return found


class Hubs:
    def __init__(self, gateway: str) -> None:
        self._gateway = gateway

    def _ask_to_keep(self, path: Any, url: str = "", refs: Sequence[str] = ()) -> None:
        """Ask the gateway to keep a downloaded file after the trial.

        The gateway decides whether to do so, and keeps only bytes that it fetched itself.
        """
        from urllib.parse import urlencode

        asked = urlencode(
            {"path": os.fsencode(os.path.abspath(path)), "url": url, "ref": refs}, True
        )
        with contextlib.suppress(OSError):
            open_directly(f"{self._gateway}/keep?{asked}").close()

    def follow_endpoint(self, module: Any) -> None:
        """Point HF_ENDPOINT at the gateway, encoding the original endpoint in the URL.

        This runs on import, because a script may set a mirror just before it imports the library.
        """
        chosen = os.environ.get("HF_ENDPOINT", "https://huggingface.co")
        if not chosen.startswith(self._gateway):
            os.environ["HF_ENDPOINT"] = f"{self._gateway}/hub/{chosen.rstrip('/').encode().hex()}"

    def in_hugging_face(self, module: Any) -> None:
        """Patch hf_hub_download to ask the gateway to keep each file."""

        @wrap(module, "hf_hub_download")
        def download(real: Any, *args: Any, **options: Any) -> Any:
            path = real(*args, **options)
            if isinstance(path, str):
                self._ask_to_keep(path, refs=_refs_to(path))
            return path

    def in_torch(self, module: Any) -> None:
        """Patch torch.hub to download through the gateway, and to ask it to keep each file."""
        if not hasattr(module, "download_url_to_file"):  # before torch 1.3
            return

        @wrap(module, "urlopen")
        def fetch(real: Any, request: Any, *args: Any, **options: Any) -> Any:
            from urllib.parse import urlencode

            url = getattr(request, "full_url", request)
            if not url.lower().startswith(("http:", "https:")):
                return real(request, *args, **options)
            return open_directly(
                f"{self._gateway}/get?{urlencode({'url': url})}", getattr(request, "headers", ())
            )

        @wrap(module, "download_url_to_file")
        def download(real: Any, url: str, dst: Any, *args: Any, **options: Any) -> None:
            real(url, dst, *args, **options)
            self._ask_to_keep(os.path.expanduser(dst), url)


def install(gateway: str) -> None:
    hubs = Hubs(gateway)
    hooks = {
        "huggingface_hub": hubs.follow_endpoint,
        "huggingface_hub.file_download": hubs.in_hugging_face,
        "torch.hub": hubs.in_torch,
    }
    AfterImport(hooks).install()
