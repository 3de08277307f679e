"""The HTTP proxy that the environment names for an endpoint."""

import ipaddress
import urllib.request
from urllib.parse import urlsplit

_LOCAL_NAMES = (".localhost", ".local", ".internal", ".svc")


def proxy_for(url: str) -> str | None:
    """``None`` for this machine and the cluster's network, which a proxy to the outside cannot reach."""
    parts = urlsplit(url)
    proxy = urllib.request.getproxies().get(parts.scheme)
    if not proxy or _is_local(parts.hostname or "") or urllib.request.proxy_bypass(parts.netloc):
        return None
    return proxy if "://" in proxy else f"http://{proxy}"


def _is_local(host: str) -> bool:
    try:
        return not ipaddress.ip_address(host).is_global
    except ValueError:
        return "." not in host or host.endswith(_LOCAL_NAMES)
