"""Servers on loopback that stand in for remote stores, in the tests and in the benchmark of sources."""

import contextlib
import http.client
import json
import logging
import os
import socket
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import quote, unquote, urlsplit


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def setup(self):
        super().setup()
        self.connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.server.connections += 1
        time.sleep(self.server.latency)  # the handshake

    def handle(self):
        with contextlib.suppress(ConnectionError):
            super().handle()

    def do_GET(self):
        server = self.server
        server.requests.append(self.path)
        server.logins.append((self.path, self.headers["Authorization"]))
        fault = server.fault(len(server.requests))
        time.sleep(server.latency)
        if isinstance(fault, tuple):
            status, headers, body = *fault, b""
        else:
            status, headers, body = server.answer(self)
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **headers}.items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command != "HEAD":
            self.close_connection |= fault == "drop"
            body = body[: len(body) // 2] if fault == "drop" else body
            server.sent.append(len(body))
            self.wfile.write(body)

    do_HEAD = do_POST = do_GET

    def log_message(self, *args):
        pass


class Server(ThreadingHTTPServer):
    """Counts what it is asked, and adds `latency` seconds to each request and each new connection.

    `fault(n)` decides the n-th request: None answers it, "drop" cuts the answer in half, and (status, headers) is
    sent in its place.
    """

    daemon_threads, request_queue_size = True, 256

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url, self.latency = f"http://127.0.0.1:{self.server_port}", 0
        self.reset()

    def reset(self):
        self.requests, self.logins, self.sent, self.connections, self.fault = [], [], [], 0, lambda number: None

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()
        return self

    def __exit__(self, *error):
        self.shutdown()
        self.server_close()


class FileServer(Server):
    """Serves a folder, with index pages. /old/X redirects to /X, and /token-ANY/X is /X."""

    def __init__(self, root):
        super().__init__()
        self.root, self.ranges, self.etags = Path(root), True, True

    def answer(self, request):
        first, _, rest = (name := unquote(urlsplit(request.path).path).lstrip("/")).partition("/")
        if first == "old":
            return 302, {"Location": f"/{quote(rest)}"}, b""
        return self.answer_with(self.root / (rest if first.startswith("token-") else name), request.headers["Range"])

    def answer_with(self, path, wanted):
        if path.is_dir():
            links = [f'<a href="{quote(each.name)}{"/" * each.is_dir()}">.</a>' for each in path.iterdir()]
            return 200, {"Content-Type": "text/html"}, "".join(['<a href="../">up</a>', *links]).encode()
        if not path.is_file():
            return 404, {}, b""
        size, headers = path.stat().st_size, {"ETag": f'"{path.stat().st_ctime_ns}"'} if self.etags else {}
        if not (self.ranges and wanted):
            return 200, headers, path.read_bytes()
        first, last = wanted.removeprefix("bytes=").split("-")
        start, stop = int(first), min(size, int(last or size) + 1)
        with path.open("rb") as file:
            body = os.pread(file.fileno(), max(0, stop - start), start)
        return 206, headers | {"Content-Range": f"bytes {start}-{stop - 1}/{size}"}, body


class HubServer(FileServer):
    """As much of Hugging Face's API as reading needs, for a folder as the data set `me/set`."""

    def answer(self, request):
        request.rfile.read(int(request.headers["Content-Length"] or 0))
        path = unquote(urlsplit(request.path).path)
        if path.startswith("/datasets/me/set/resolve/main/"):
            return self.answer_with(self.root / path.split("/", 6)[6], request.headers["Range"])
        if not path.startswith("/api/datasets/me/set"):
            return 404, {}, b""
        if "/tree/" not in path:
            return 200, {}, json.dumps({"id": "me/set", "sha": "0" * 40}).encode()
        folder = self.root / path.partition("/tree/main")[2].lstrip("/")
        entries = [
            {
                "type": "directory" if each.is_dir() else "file",
                "path": str(each.relative_to(self.root)),
                "size": each.stat().st_size,
                "oid": str(each.stat().st_ctime_ns),
            }
            for each in folder.glob("**/*" if "recursive=true" in request.path.lower() else "*")
        ]
        return 200, {}, json.dumps(entries).encode()


class S3Front(Server):
    """Passes requests on to an S3 server, so that they can be counted and made to fail."""

    def __init__(self, port):
        import boto3

        super().__init__()
        self._port, self._client = port, boto3.client("s3", endpoint_url=f"http://127.0.0.1:{port}")
        self._client.create_bucket(Bucket="bucket")

    def upload(self, folder, prefix):
        for path in sorted(path for path in folder.rglob("*") if path.is_file()):
            self._client.put_object(Bucket="bucket", Key=f"{prefix}{path.relative_to(folder)}", Body=path.read_bytes())

    def answer(self, request):
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", self._port)) as connection:
            connection.request(request.command, request.path, headers=dict(request.headers))
            reply = connection.getresponse()
            headers = {
                name: value for name, value in reply.getheaders() if name not in ("Connection", "Server", "Date")
            }
            return reply.status, headers, reply.read()


@contextlib.contextmanager
def s3_on_loopback():
    """Start moto's S3 server, and point the environment at it, with dummy credentials and no metadata look-ups."""
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        del os.environ[name]
    os.environ.update(AWS_ACCESS_KEY_ID="dummy", AWS_SECRET_ACCESS_KEY="dummy-secret", AWS_DEFAULT_REGION="us-east-1")
    os.environ.update(AWS_CONFIG_FILE=os.devnull, AWS_SHARED_CREDENTIALS_FILE=os.devnull)
    os.environ.update(
        AWS_EC2_METADATA_DISABLED="true", AWS_MAX_ATTEMPTS="1", no_proxy="127.0.0.1", NO_PROXY="127.0.0.1"
    )
    from moto.moto_server.werkzeug_app import create_backend_app
    from werkzeug.serving import make_server

    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    moto = make_server("127.0.0.1", 0, create_backend_app("s3"), threaded=True)
    threading.Thread(target=moto.serve_forever, args=[0.01], daemon=True).start()
    try:
        with S3Front(moto.server_port) as front:
            os.environ["AWS_ENDPOINT_URL"] = front.url
            yield front
    finally:
        moto.shutdown()


def write_parquet(folder, rows, file_rows, group_rows, split="train"):
    """Have `datasets` write rows of (bytes, path, class name), named as it names them on the Hub."""
    import datasets

    datasets.disable_progress_bars()
    label = datasets.ClassLabel(names=sorted({name for *_, name in rows}, reverse=True))
    features, starts = datasets.Features(image=datasets.Image(), label=label), range(0, len(rows), file_rows)
    folder.mkdir(parents=True, exist_ok=True)
    for number, part in enumerate(rows[start : start + file_rows] for start in starts):
        columns = {"image": [{"bytes": each, "path": path} for each, path, _ in part], "label": [n for *_, n in part]}
        path = folder / f"{split}-{number:05d}-of-{len(starts):05d}.parquet"
        datasets.Dataset.from_dict(columns, features).to_parquet(path, batch_size=group_rows)
