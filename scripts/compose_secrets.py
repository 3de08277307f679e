"""Print a fresh value for each secret that docker-compose.yaml asks for."""

import base64
import re
import secrets
from pathlib import Path

compose_file = Path(__file__).resolve().parents[1] / "docker-compose.yaml"
for name in sorted(set(re.findall(r"\$\{(\w+):\?", compose_file.read_text()))):
    key = secrets.token_bytes(32)
    print(f"{name}={base64.urlsafe_b64encode(key).decode() if 'FERNET' in name else key.hex()}")
