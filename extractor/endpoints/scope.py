"""Which hosts may be contacted without `--allow-remote`."""

import ipaddress


def is_loopback(host: str) -> bool:
    """Names are never looked up: a lookup is traffic, and its answer can change."""
    try:
        address = ipaddress.ip_address(host)
    except ValueError:
        return host == "localhost"
    return (getattr(address, "ipv4_mapped", None) or address).is_loopback
