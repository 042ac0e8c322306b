"""Where answers come from: a victim in this process, a callable, or a server."""
