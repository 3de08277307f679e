"""A Postgres connection, read as its own provider reads it. That provider need not be installed."""

from airflow.providers.common.compat.sdk import Connection

from airflow_provider_rayllm.errors import ConfigError
from airflow_provider_rayllm.hooks._access import as_flag

_NOT_FOR_LIBPQ = {
    *("iam", "redshift", "redshift-serverless", "cluster-identifier", "workgroup-name", "aws_conn_id"),
    *("azure_conn_id", "cursor", "sqlalchemy_scheme", "sqlalchemy_query"),
}


def libpq_parameters(connection: Connection) -> dict[str, str]:
    """Whatever the connection leaves out, libpq finds where the driver runs."""
    extra = connection.extra_dejson
    if as_flag(extra.get("iam")):
        raise ConfigError(
            f"The connection {connection.conn_id!r} uses iam, whose token would expire before the job "
            "commits. Give it a password."
        )
    given = {
        "host": connection.host,
        "port": connection.port,
        "dbname": connection.schema,
        "user": connection.login,
        "password": connection.password,
        **{name: value for name, value in extra.items() if name not in _NOT_FOR_LIBPQ},
    }
    return {name: str(value) for name, value in given.items() if value not in (None, "")}
