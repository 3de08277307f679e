"""A stand-in for Google Cloud Storage's XML API, on loopback. No emulator on PyPI honours its conditions.

Like the service, it gives MD5 ETags, takes a write's condition only as a generation, and lists no generation.
"""

import hashlib
import itertools
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, unquote, urlsplit
from xml.sax.saxutils import escape

import pytest

from airflow_provider_rayllm.spec.access import Access

_PAGE = 3


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def _handle(self):
        address, sent = urlsplit(self.path), self.rfile.read(int(self.headers.get("Content-Length", 0)))
        bucket, _, key = unquote(address.path[1:]).partition("/")
        with self.server.lock:
            if self.server.failures:
                status, body, headers = self.server.failures.pop(), b"", {}
            elif bucket != "bucket":
                status, body, headers = 404, b"<Error><Code>NoSuchBucket</Code></Error>", {}
            elif key:
                status, body, headers = self._object(key, sent)
            else:
                status, body, headers = 200, self._listing(**dict(parse_qsl(address.query))).encode(), {}
        self.send_response(status)
        length = {"Connection": "close"} if key in self.server.unpacked else {"Content-Length": len(body)}
        for name, value in (headers | length).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(b"" if self.command == "HEAD" else body)

    do_GET = do_HEAD = do_PUT = do_DELETE = _handle

    def _object(self, key, sent):
        objects = self.server.objects
        data, generation = objects.get(key, (None, "0"))
        if self.headers.get("x-goog-if-generation-match", generation) != generation:
            return 412, b"", {}
        if self.command == "PUT":
            data, generation = objects[key] = sent, str(next(self.server.generations))
        if data is None:
            return 404, b"", {}
        if self.command == "DELETE":
            del objects[key]
            return 204, b"", {}
        headers = {
            "ETag": _etag(data),
            "x-goog-generation": generation,
            "Last-Modified": self.date_time_string(),
        }
        if key not in self.server.unpacked and (wanted := self.headers.get("Range")):
            first, last = map(int, wanted.removeprefix("bytes=").split("-"))
            return (
                206,
                data[first : last + 1],
                {**headers, "Content-Range": f"bytes {first}-{last}/{len(data)}"},
            )
        return 200, b"" if self.command == "PUT" else data, headers

    def _listing(self, prefix="", delimiter=None, **query):
        entries = {}
        for key, (data, _) in self.server.objects.items():
            name, slash, _ = key[len(prefix) :].partition(delimiter or "\0")
            if key.startswith(prefix) and slash:
                folder = f"{prefix}{name}/"
                entries[folder] = f"<CommonPrefixes><Prefix>{escape(folder)}</Prefix></CommonPrefixes>"
            elif key.startswith(prefix):
                entries[key] = (
                    f"<Contents><Key>{escape(key)}</Key><Size>{len(data)}</Size><ETag>{_etag(data)}</ETag>"
                    "<LastModified>2026-12-01T00:00:00Z</LastModified></Contents>"
                )
        names = sorted(name for name in entries if name > query.get("continuation-token", ""))
        page = sorted(entries[name] for name in names[:_PAGE])
        if names[_PAGE:]:
            page.append(f"<NextContinuationToken>{escape(names[_PAGE - 1])}</NextContinuationToken>")
        return f"<ListBucketResult>{''.join(page)}</ListBucketResult>"

    def log_message(self, *_):
        pass


def _etag(data):
    return f'"{hashlib.md5(data).hexdigest()}"'


class FakeGCS(ThreadingHTTPServer):
    url, request_queue_size = "gs://bucket", 64

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.objects, self.generations, self.lock = {}, itertools.count(1), threading.Lock()
        self.failures = []
        """Statuses for the next requests."""
        self.unpacked = set()
        """The keys stored with Content-Encoding: gzip, which are sent whole and without a length."""

    @property
    def key(self):
        """A service account's key, in the form by which obstore is pointed at an emulator."""
        address = {"gcs_base_url": f"http://127.0.0.1:{self.server_port}", "disable_oauth": True}
        account = {"type": "service_account", "client_email": "", "private_key": "", "private_key_id": ""}
        return json.dumps(account | address)

    @property
    def access(self):
        return Access(secrets={"google_service_account_key": self.key}, use_instance_metadata=False)


@pytest.fixture
def gcs():
    pytest.importorskip("obstore")
    with FakeGCS() as server:
        threading.Thread(target=server.serve_forever, args=(0.005,), daemon=True).start()
        yield server
        server.shutdown()
