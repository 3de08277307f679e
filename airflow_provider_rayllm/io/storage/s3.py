"""S3 and its kin, through boto3: pyarrow has no conditional write, and publishes half of a failed one."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any, BinaryIO

from botocore.exceptions import BotoCoreError, ClientError, NoCredentialsError, ParamValidationError

from airflow_provider_rayllm.errors import StorageError
from airflow_provider_rayllm.io.storage.aws import s3_client, session_for
from airflow_provider_rayllm.io.storage.ranges import open_in_ranges
from airflow_provider_rayllm.io.storage.s3_options import options_like
from airflow_provider_rayllm.io.storage.store import (
    ABSENT,
    FileInfo,
    Listing,
    RefusedError,
    UnavailableNameError,
    WriteConflictError,
    no_credentials,
)
from airflow_provider_rayllm.spec.access import Access

_MISSING = {"404", "NoSuchKey", "NotFound"}
_CONFLICT = {"412", "PreconditionFailed", "409", "ConditionalRequestConflict"}
_FORBIDDEN = {"403", "AccessDenied"}
_DENIED = {*_FORBIDDEN, "InvalidAccessKeyId", "SignatureDoesNotMatch", "ExpiredToken"}
_OF_THE_NAME = {*_FORBIDDEN, "404", "NoSuchKey", "NoSuchBucket", "KeyTooLongError"}
_BUSY = {"408", "429", "RequestTimeout", "SlowDown", "OperationAborted", "ConditionalRequestConflict"}
_LARGEST_PUT, _PART_BYTES = 5 * 10**9, 2**28


class S3Store:
    def __init__(self, access: Access) -> None:
        self._settings, self._session = access.s3, session_for(access)
        self._client = s3_client(self._session, access.s3)
        self._client.meta.events.register("provide-client-params.s3", self._add_extra_args)
        self._quote = '"'
        self._sent, self._listings = threading.local(), dict[str, Any]()
        self._client.meta.events.register(
            "before-send.s3.ListObjectsV2", lambda request, **_: setattr(self._sent, "listing", request)
        )

    def _add_extra_args(self, params: dict[str, Any], model: Any, **_: Any) -> None:
        for name, value in self._settings.extra_args.items():
            if name in model.input_shape.members:
                params[name] = value

    def stat(self, path: str) -> FileInfo | None:
        if not _locate(path)["Key"]:
            return None
        with _explained("read", path):
            head = self._unless_missing(self._client.head_object, path)
        if not head or head.get("ContentType") == "httpd/unix-directory":  # servers backed by a file system
            return None
        return FileInfo(path, head["ContentLength"], _version(head))

    def read(self, path: str) -> tuple[bytes, str] | None:
        with _explained("read", path):
            response = self._unless_missing(self._client.get_object, path)
            return (response["Body"].read(), _version(response)) if response else None

    def _unless_missing(self, call: Callable[..., Any], path: str) -> Any:
        try:
            return call(**_locate(path))
        except ClientError as error:
            if _code(error) in _MISSING or (_code(error) in _FORBIDDEN and self._is_unlisted(path)):
                return None
            raise

    def _is_unlisted(self, path: str) -> bool:
        """A role that is limited to ``in/*`` gets 403 for ``in``, and from Ceph for any missing key."""
        bucket, key = _locate(path).values()
        for prefix in (key, f"{key}/"):
            try:
                page = self._client.list_objects_v2(Bucket=bucket, Prefix=prefix, MaxKeys=1)
                return all(item["Key"] != key for item in page.get("Contents", []))
            except ClientError as error:
                if _code(error) not in _FORBIDDEN:
                    raise
        return False

    def open(self, path: str) -> BinaryIO:
        return open_in_ranges(self, path, self._read_range)

    def _read_range(self, path: str, start: int, end: int) -> tuple[bytes, str]:
        with _explained("read", path):
            response = self._client.get_object(**_locate(path), Range=f"bytes={start}-{end - 1}")
            return response["Body"].read(), _version(response)

    def write(self, path: str, data: bytes, expect: str | None = None) -> str:
        with _explained("write", path):
            try:
                if len(data) > _LARGEST_PUT:
                    return _version(self._write_in_parts(path, data, expect))
                return _version(self._expecting(path, expect, partial(self._client.put_object, Body=data)))
            except (ClientError, BotoCoreError) as error:
                if expect is None or _code(error) in _DENIED:
                    raise
                # A lost reply makes the retry of our own write fail, and a loser may get a 500: read back.
                stored, version = self.read(path) or (None, ABSENT)
                if stored == data:
                    return version
                if version != expect or _code(error) in _CONFLICT:
                    raise WriteConflictError(path) from None
                raise

    def _write_in_parts(self, path: str, data: bytes, expect: str | None) -> Any:
        # boto3's own uploader takes no condition.
        client, location = self._client, _locate(path)
        upload_id, parts = client.create_multipart_upload(**location)["UploadId"], []
        wanted = {"ETag", f"Checksum{self._settings.extra_args.get('ChecksumAlgorithm')}"}
        try:
            for number, start in enumerate(range(0, len(data), _PART_BYTES), 1):
                body = data[start : start + _PART_BYTES]
                part = client.upload_part(**location, UploadId=upload_id, PartNumber=number, Body=body)
                parts.append({"PartNumber": number, **{name: part[name] for name in wanted & part.keys()}})
            info = self.stat(path)  # Ceph 16 ignores the condition on this last call
            if expect not in (None, info.version if info else ABSENT):
                raise WriteConflictError(path)
            complete = partial(
                client.complete_multipart_upload, UploadId=upload_id, MultipartUpload={"Parts": parts}
            )
            response = self._expecting(path, expect, complete)
            return response if response.get("ETag") else client.head_object(**location)  # and gives no ETag
        except BaseException:
            with suppress(ClientError, BotoCoreError):  # parts are billed until then
                client.abort_multipart_upload(**location, UploadId=upload_id)
            raise

    def _expecting(self, path: str, expect: str | None, call: Callable[..., Any]) -> Any:
        location, quote = _locate(path), self._quote
        if not expect:
            return call(**location, **({} if expect is None else {"IfNoneMatch": "*"}))
        try:
            return call(**location, IfMatch=f"{quote}{expect}{quote}")
        except ClientError as error:
            if _code(error) not in _CONFLICT or not ((info := self.stat(path)) and info.version == expect):
                raise
        # AWS takes an ETag with or without its quotes. Ceph takes it only without, and others only with.
        quote = "" if quote else '"'
        response = call(**location, IfMatch=f"{quote}{expect}{quote}")
        self._quote = quote
        return response

    def delete(self, path: str, expect: str | None = None) -> None:
        # Many servers that honour a condition on a write ignore one here.
        if expect and (info := self.stat(path)) and info.version != expect:
            raise WriteConflictError(path)
        with _explained("delete", path):
            try:
                self._expecting(path, expect or None, self._client.delete_object)
            except ClientError as error:
                if _code(error) in _CONFLICT:
                    if self.stat(path):
                        raise WriteConflictError(path) from None
                elif _code(error) == "NotImplemented" and expect:
                    self.delete(path)
                elif _code(error) not in _MISSING:
                    raise

    def list_folder(self, folder: str) -> Listing:
        return self._list(folder, Delimiter="/")

    def list_tree(self, folder: str) -> list[FileInfo]:
        return self._list(folder).files

    def _list(self, folder: str, **options: str) -> Listing:
        bucket, key = _locate(folder).values()
        files, folders = [], []
        with _explained("list", folder):
            for page in self._client.get_paginator("list_objects_v2").paginate(
                Bucket=bucket, Prefix=f"{key}/" if key else "", **options
            ):
                files += [
                    FileInfo(f"s3://{bucket}/{item['Key']}", item["Size"], _version(item))
                    for item in page.get("Contents", [])
                    if not item["Key"].endswith("/")
                ]
                folders += [f"s3://{bucket}/{item['Prefix'][:-1]}" for item in page.get("CommonPrefixes", [])]
        return Listing(sorted(files, key=lambda file: file.path), sorted(folders))

    def fingerprint(self, info: FileInfo) -> str:
        return info.version

    def options_for(self, path: str) -> dict[str, str]:
        bucket, key = _locate(path).values()
        with _explained("reach", path):
            if bucket not in self._listings:  # boto3 follows a redirect to the bucket's region
                self._client.list_objects_v2(Bucket=bucket, Prefix=f"{key}/" if key else "", MaxKeys=1)
                self._listings[bucket] = self._sent.listing
            return options_like(self._listings[bucket], self._session, self._settings)


def _locate(path: str) -> dict[str, str]:
    bucket, _, key = path.removeprefix("s3://").partition("/")
    return {"Bucket": bucket, "Key": key}


def _version(response: Any) -> str:
    return str(response["ETag"]).strip('"')


def _code(error: Exception) -> str:
    return str(error.response.get("Error", {}).get("Code")) if isinstance(error, ClientError) else ""


@contextmanager
def _explained(action: str, path: str) -> Iterator[None]:
    try:
        yield
    except NoCredentialsError:
        raise no_credentials(path, "aws_conn_id or the AWS variables") from None
    except ClientError as error:
        # S3 echoes the key id and the signed request in some messages, so only the code is shown.
        hint = " Check the credentials and the bucket's policy." if _code(error) in _DENIED else ""
        status = error.response.get("ResponseMetadata", {}).get("HTTPStatusCode", 500)
        may_pass = (status >= 500 and status != 501) or _BUSY & {str(status), _code(error)}
        kind = StorageError if may_pass else RefusedError
        if _code(error) in _OF_THE_NAME:
            kind = UnavailableNameError
        raise kind(
            f"Cannot {action} {path}: S3 answered {_code(error)}.{hint}", code="storage_failed"
        ) from None
    except BotoCoreError as error:
        is_lasting = isinstance(error, ParamValidationError) or "CERTIFICATE_VERIFY_FAILED" in str(error)
        kind = RefusedError if is_lasting else StorageError
        raise kind(f"Cannot {action} {path}: {error}", code="storage_failed") from None
