"""Real servers on loopback, cheap enough to start one per test."""

import threading
from contextlib import contextmanager

from victim_server.serving import listen, url_of, uvicorn_server


@contextmanager
def serve_in_thread(asgi_app):
    """Run the app under uvicorn on a free port, and yield its URL."""
    server = uvicorn_server(asgi_app)
    server.config.timeout_graceful_shutdown = 1
    with listen("127.0.0.1", 0) as listener:
        url = url_of(listener)
        thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
        thread.start()
        while thread.is_alive() and not server.started:
            thread.join(0.002)
        assert server.started, "uvicorn did not start"
        try:
            yield url
        finally:
            server.should_exit = True
            thread.join(30)
