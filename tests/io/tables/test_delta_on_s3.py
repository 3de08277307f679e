"""deltalake reaches S3 as the connection says, although it does not go through boto3."""

import http.client
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit

import pytest

from airflow_provider_rayllm.io.storage.router import Storage
from airflow_provider_rayllm.io.tables.delta import open_delta
from airflow_provider_rayllm.io.tables.writing.delta import DeltaTarget
from tests.support.tables import Delta
from tests.support.tls import tls_proxy, write_certificate

pytestmark = pytest.mark.slow
REGION = "eu-west-2"


class _Gate(BaseHTTPRequestHandler):
    """An HTTP proxy before a bucket that lies in `REGION`."""

    protocol_version, disable_nagle_algorithm = "HTTP/1.1", True

    def _relay(self):
        body, address = self.rfile.read(int(self.headers.get("Content-Length", 0))), urlsplit(self.path)
        bucket, is_virtual, _ = self.headers["Host"].partition(".s3.localhost")
        status, headers, data = 301, {"x-amz-bucket-region": REGION}, b""
        if f"/{REGION}/s3/" in self.headers["Authorization"]:
            self.server.seen.append((self.command, self.path, self.headers))
            path = (f"/{bucket}" if is_virtual else "") + f"{address.path}?{address.query}"
            upstream = http.client.HTTPConnection(self.server.upstream, timeout=30)
            sent = {name: one for name, one in self.headers.items() if name.lower() not in ("host", "expect")}
            upstream.request(self.command, path, body, sent)
            reply = upstream.getresponse()
            status, headers, data = reply.status, dict(reply.headers), reply.read()
            upstream.close()
        self.send_response_only(status)
        for name, value in ({"Content-Length": len(data)} | headers).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(data)

    do_GET = do_HEAD = do_PUT = do_POST = _relay


@pytest.fixture
def gate(moto_s3):
    with ThreadingHTTPServer(("127.0.0.1", 0), _Gate) as server:
        server.upstream, server.seen = urlsplit(moto_s3.endpoint).netloc, []
        server.endpoint = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.005,), daemon=True).start()
        yield server
        server.shutdown()


def access_to(bucket, **settings):
    return bucket.access.model_copy(update={"s3": bucket.access.s3.model_copy(update=settings)})


def test_a_proxy_the_addressing_style_and_the_buckets_real_region(job, moto_s3, gate, monkeypatch):
    monkeypatch.setenv("AWS_ENDPOINT_URL_S3", moto_s3.endpoint)
    endpoint, table = f"s3.localhost:{gate.server_port}", Delta(None, "replies", moto_s3.url)
    config = {"proxies": {"http": gate.endpoint}, "s3": {"addressing_style": "virtual"}}
    access = access_to(moto_s3, endpoint_url=f"http://{endpoint}", config_kwargs=config)
    job.write(1)
    job.succeed(output_table=table.as_output, access=access)
    assert [method for method, _, _ in gate.seen].count("PUT") == 3
    assert all(path.startswith(f"http://{moto_s3.name}.{endpoint}/") for _, path, _ in gate.seen)


@pytest.mark.filterwarnings("ignore:Unverified HTTPS")
def test_verify(tmp_path, moto_s3):
    certificate = write_certificate(tmp_path)
    with tls_proxy(moto_s3.endpoint, certificate) as port:
        for verify in (certificate, False):
            access = access_to(moto_s3, endpoint_url=f"https://127.0.0.1:{port}", verify=verify)
            assert open_delta(Storage(access), f"{moto_s3.url}/none") is None


def test_each_file_gets_the_acl_even_if_the_first_try_ends_at_its_commit(job, moto_s3, mocker):
    extra = {"ACL": "authenticated-read", "StorageClass": "STANDARD_IA"}
    table, client = Delta(None, "replies", moto_s3.url), moto_s3.client
    settings = {"output_table": table.as_output, "access": access_to(moto_s3, extra_args=extra)}
    job.write(1, "dt=it's a day/1.jsonl")
    mocker.patch.object(DeltaTarget, "settle", side_effect=OSError("killed"))
    job.fail(**settings)
    mocker.stopall()
    job.succeed(**settings)
    files = client.list_objects_v2(Bucket=moto_s3.name)["Contents"]
    assert [file["StorageClass"] for file in files] == ["STANDARD_IA"] * 3
    for file in files:
        assert "AuthenticatedUsers" in str(client.get_object_acl(Bucket=moto_s3.name, Key=file["Key"]))
