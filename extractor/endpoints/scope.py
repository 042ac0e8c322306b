"""Which hosts may be contacted without `--allow-remote`."""

import ipaddress


def is_loopback(host: str) -> bool:
    """Say whether a host is this machine, without a lookup: that is traffic, and can change."""
    try:
        address = ipaddress.ip_address(host)
    except ValueError:
        return host == "localhost"
    return (getattr(address, "ipv4_mapped", None) or address).is_loopback
