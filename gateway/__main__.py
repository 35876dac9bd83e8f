"""`python -m gateway` is `buzz-gateway`."""

from gateway.cli.main import main

main()
