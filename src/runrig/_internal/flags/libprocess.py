"""The LIBPROCESS_SSL_* variables, as the --tls_* flags that they stand for."""

from collections.abc import Iterator, Mapping

from runrig._internal.base.errors import StartupError

_PREFIXES = ("SSL_", "LIBPROCESS_SSL_")  # Mesos still honours the first.
_FLAGS = {  # Later ones win.
    "CERT_FILE": "tls_cert",
    "KEY_FILE": "tls_key",
    "CA_DIR": "tls_ca",
    "CA_FILE": "tls_ca",
    "CIPHERS": "tls_ciphers",
    "SUPPORT_DOWNGRADE": "tls_allow_plain",
    "REQUIRE_CERT": "tls_require_client_cert",
    "REQUIRE_CLIENT_CERT": "tls_require_client_cert",
}
# In Mesos, REQUIRE_CERT implies VERIFY_CERT.
_VERIFYING = ("VERIFY_CERT", "VERIFY_SERVER_CERT", "REQUIRE_CERT", "REQUIRE_CLIENT_CERT")
_TOO_OLD = ("ENABLE_SSL_V3", "ENABLE_TLS_V1_0", "ENABLE_TLS_V1_1")
_UNDERSTOOD = {*_FLAGS, *_VERIFYING, *_TOO_OLD, "ENABLED", "ENABLE_TLS_V1_2", "ENABLE_TLS_V1_3"}


def tls_settings(environment: Mapping[str, str]) -> Iterator[tuple[str, str, str]]:
    """Yield each flag's name, its value, and the variable that it came from."""
    given = _given(environment)
    if not _is_on(given, "ENABLED"):
        return
    for name in ("CERT_FILE", "KEY_FILE"):
        if name not in given:
            raise StartupError(f"{given['ENABLED'][0]} asks for TLS; set LIBPROCESS_SSL_{name} too")
    for name, flag in _FLAGS.items():
        if name in given:
            yield flag, given[name][1], given[name][0]
    if not any(_is_on(given, name) for name in _VERIFYING):
        yield "tls_verify_master", "false", "LIBPROCESS_SSL_VERIFY_SERVER_CERT"
    if "ENABLE_TLS_V1_2" in given and not _is_on(given, "ENABLE_TLS_V1_2"):
        yield "tls_min_version", "1.3", given["ENABLE_TLS_V1_2"][0]


def tls_warnings(environment: Mapping[str, str]) -> list[str]:
    """Return a warning for each variable without effect. Raises StartupError for an unsafe one."""
    given = _given(environment)
    for name in _TOO_OLD:
        if _is_on(given, name):
            raise StartupError(f"{given[name][0]}: versions before TLS 1.2 are unsafe; unset it")
    enabled = _is_on(given, "ENABLED")
    return [
        f"{variable} has no effect" + ("" if enabled else ": LIBPROCESS_SSL_ENABLED is not set")
        for name, (variable, _) in sorted(given.items())
        if variable.startswith("LIBPROCESS_")
        and name != "ENABLED"
        and not (enabled and name in _UNDERSTOOD)
    ]


def _given(environment: Mapping[str, str]) -> dict[str, tuple[str, str]]:
    """Return each variable's whole name and value, by its name without the prefix."""
    return {
        variable.removeprefix(prefix): (variable, value)
        for prefix in _PREFIXES
        for variable, value in environment.items()
        if variable.startswith(prefix) and value
    }


def _is_on(given: Mapping[str, tuple[str, str]], name: str) -> bool:
    variable, value = given.get(name, ("", "false"))
    if value not in ("true", "1", "false", "0"):
        raise StartupError(f"{variable} must be true or false")
    return value in ("true", "1")
