# Debian, not Alpine: python-flint has no wheels for musl.
FROM python:3.11-slim

ENV PYTHONUNBUFFERED=1 PIP_NO_CACHE_DIR=1 PIP_DISABLE_PIP_VERSION_CHECK=1

WORKDIR /src
COPY pyproject.toml constraints.txt README.md LICENSE ./
COPY attention_core attention_core
COPY attacks attacks
COPY victim_server victim_server
COPY extractor extractor
RUN pip install --constraint constraints.txt .

# A new volume at /model takes the owner of this folder.
RUN useradd --create-home --uid 10001 victim && install --directory --owner victim /model
USER victim
WORKDIR /home/victim

EXPOSE 8000
HEALTHCHECK --interval=5s --timeout=5s --start-period=30s \
    CMD ["python", "-c", "import httpx; httpx.get('http://127.0.0.1:8000/healthz', trust_env=False).raise_for_status()"]
CMD ["victim-server", "serve", "--host", "0.0.0.0", "--port", "8000"]
