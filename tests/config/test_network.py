"""Which proxy and which authorities apply to an agent's relay."""

import pytest

from tests.config.loading import agent, configuration, problems, write
from tests.support.network import private_certificate

PROXY = "http://proxy.test:3128"


@pytest.mark.parametrize(
    ("relay", "variables", "expected"),
    [
        ("wss://buzz.test", {"HTTPS_PROXY": PROXY}, PROXY),
        ("wss://localhost", {"HTTPS_PROXY": "proxy.test:3128/"}, PROXY),
        ("wss://buzz.test", {"https_proxy": PROXY, "HTTPS_PROXY": "http://other.test"}, PROXY),
        ("wss://buzz.test", {"HTTP_PROXY": PROXY}, None),
        ("ws://buzz.test", {"HTTP_PROXY": PROXY}, PROXY),
        ("ws://buzz.test", {"ALL_PROXY": PROXY}, PROXY),
        ("wss://buzz.test", {"ALL_PROXY": PROXY, "BUZZ_GATEWAY_RELAY_DIAL": "ws://relay:3000"}, None),
        ("wss://a.buzz.test", {"HTTPS_PROXY": PROXY, "NO_PROXY": "localhost, .Buzz.test"}, None),
        ("wss://a.buzz.test", {"HTTPS_PROXY": PROXY, "no_proxy": "*.buzz.test"}, None),
        ("wss://buzz.test", {"HTTPS_PROXY": PROXY, "NO_PROXY": "buzz.test:443"}, None),
        ("wss://buzz.test", {"HTTPS_PROXY": PROXY, "NO_PROXY": "*"}, None),
        ("wss://abuzz.test", {"HTTPS_PROXY": PROXY, "NO_PROXY": "buzz.test"}, PROXY),
        ("wss://10.1.2.3", {"HTTPS_PROXY": PROXY, "NO_PROXY": "10.0.0.0/8"}, None),
        ("wss://[::1]:8443", {"HTTPS_PROXY": PROXY, "NO_PROXY": "::1"}, None),
    ],
)
def test_the_proxy_is_chosen_alike_from_the_environment_and_from_a_file(relay, variables, expected):
    file = write("agent.env", "".join(f'{name}="{value}"\r\n' for name, value in variables.items()))

    assert agent(BUZZ_RELAY_URL=relay, **variables).relay_proxy == expected
    assert agent(file, BUZZ_RELAY_URL=relay).relay_proxy == expected


@pytest.mark.parametrize("url", ["socks5://me:hunter2@proxy.test", "http://me:hunter2/x@proxy.test"])
def test_a_proxy_that_cannot_be_used_is_a_warning_without_its_password(url):
    loaded = configuration(BUZZ_RELAY_URL="wss://buzz.test", HTTPS_PROXY=url)

    (warning,) = loaded.warnings
    assert (loaded.agents[0].relay_proxy, "HTTPS_PROXY" in warning, "hunter2" in warning) == (
        None,
        True,
        False,
    )


@pytest.mark.parametrize("variable", ["BUZZ_GATEWAY_CA_FILE", "SSL_CERT_FILE"])
def test_authorities_are_read_from_a_file_as_people_save_it(tmp_path, variable):
    pem = private_certificate(tmp_path, "buzz.test")[0].read_text()
    saved = write("ca.pem", f"\ufeff# Zürich\n{pem}".replace("\n", "\r\n"))

    assert agent(write("agent.env", f"{variable}={saved}")).relay_authorities == pem.strip()


@pytest.mark.parametrize("text", ["", "-----BEGIN CERTIFICATE-----\nAAAA\n-----END CERTIFICATE-----"])
def test_a_file_with_no_certificate_is_refused(text):
    (problem,) = problems(BUZZ_GATEWAY_CA_FILE=str(write("ca.pem", text)))
    assert problem.startswith("BUZZ_GATEWAY_CA_FILE: the file holds no valid PEM certificate")
