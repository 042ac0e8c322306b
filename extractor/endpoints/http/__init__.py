"""The HTTP client. The rest of the package sees only `HttpEndpoint`."""

from extractor.endpoints.http.endpoint import HttpEndpoint

__all__ = ["HttpEndpoint"]
