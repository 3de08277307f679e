"""Copy a folder to S3, making the bucket if need be: ``upload_folder.py FOLDER s3://BUCKET/PREFIX``."""

import sys
from contextlib import suppress
from pathlib import Path

import boto3


def upload(folder: Path, url: str) -> None:
    bucket, _, prefix = url.removeprefix("s3://").partition("/")
    s3 = boto3.client("s3")
    with suppress(s3.exceptions.BucketAlreadyOwnedByYou, s3.exceptions.BucketAlreadyExists):
        s3.create_bucket(Bucket=bucket)
    for file in folder.rglob("*"):
        if file.is_file():
            s3.upload_file(str(file), bucket, f"{prefix}/{file.relative_to(folder).as_posix()}")


if __name__ == "__main__":
    upload(Path(sys.argv[1]), sys.argv[2])
