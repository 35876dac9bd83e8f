"""`buzz-gateway keygen`."""

from pathlib import Path
from typing import Annotated

import typer

from gateway.cli.options import AsJson
from gateway.cli.output import WRONG_USAGE, fail, print_json, print_text
from gateway.config.envfile import format_env_file, write_env_file


def keygen(
    output: Annotated[
        Path | None,
        typer.Option("--output", "-o", metavar="FILE", help="Write the key to a new, private env file."),
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Make a key for an agent, and print it as an env file."""
    from gateway.nostr.keys import Keys, npub

    keys = Keys.generate()
    public = {"pubkey": keys.pubkey, "npub": npub(keys.pubkey)}
    variables = {"BUZZ_PRIVATE_KEY": keys.nsec}
    comment = f"Public key: {public['npub']}\nIn hex: {keys.pubkey}"
    if output is not None:
        try:
            write_env_file(output, variables, comment=comment)
        except FileExistsError:
            fail(f"{output} exists, and may hold a key. Name another file.", WRONG_USAGE)
        except OSError as error:
            fail(f"{output} cannot be written: {error.strerror}.")
    if as_json:
        print_json(public if output else public | {"nsec": keys.nsec})
    elif output:
        print_text(f"Wrote {output}, which only you can read.\n{comment}")
    else:
        print_text(format_env_file(variables, comment=comment).rstrip())
