"""The certificate that clients are shown. It is read once, at the start, so a reload never depends on its files."""

import ssl

from gateway.config.schema import Config
from gateway.core.errors import InputError


def server_context(config: Config) -> ssl.SSLContext | None:
    cert, key = config.tls_cert, config.tls_key
    if cert is None or key is None:
        return None

    def no_password() -> str:
        raise InputError(f"tls_key: {key} has a password; remove it with `openssl pkey -in {key} -out NEW`")

    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    try:
        cert.open("rb").close()  # OpenSSL would not say which file it could not read
        key.open("rb").close()
        context.load_cert_chain(cert, key, no_password)
    except ssl.SSLError as error:
        if error.reason in ("KEY_VALUES_MISMATCH", "NO_CERTIFICATE_ASSIGNED"):
            raise InputError(f"tls_key: {key} is not the key of the certificate in {cert}") from None
        cause = f" ({error.reason})" if error.reason else ""
        raise InputError(f"tls_cert, tls_key: {cert} must be a PEM certificate and {key} its PEM key{cause}") from None
    except OSError as error:
        raise InputError(f"tls_cert, tls_key: cannot read {error.filename} ({error.strerror})") from None
    return context
