"""Does what the postgres image does with its POSTGRES_* variables: ``postgres_image.py FOLDER PORT``."""

import os
import pwd
import subprocess
import sys

folder, port = sys.argv[1:]
user, password, database = (os.environ[f"POSTGRES_{name}"] for name in ("USER", "PASSWORD", "DB"))
os.mkdir(folder)
if os.geteuid() == 0:  # PostgreSQL refuses to run as root
    nobody = pwd.getpwnam("nobody").pw_uid
    os.chown(folder, nobody, -1)
    os.setuid(nobody)

subprocess.run(["initdb", "-D", folder, "-U", user, "--auth-host=scram-sha-256", "-E", "UTF8"], check=True)
statements = f"ALTER ROLE {user} PASSWORD '{password}'\nCREATE DATABASE {database}\n"
subprocess.run(["postgres", "--single", "-D", folder, "postgres"], input=statements.encode(), check=True)
os.execvp("postgres", ["postgres", "-D", folder, "-h", "127.0.0.1", "-p", port, "-k", ""])
