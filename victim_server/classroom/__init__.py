"""Class mode: one server, and for each student a key, a secret model and a quota."""
