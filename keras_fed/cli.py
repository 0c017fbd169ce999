"""The `keras-fed` command."""

import argparse
import pathlib
import sys
from collections.abc import Sequence

from keras_fed.browser import files
from keras_fed.core import token_file
from keras_fed.core.version import __version__
from keras_fed.errors import Error


def main(arguments: Sequence[str] | None = None) -> int:
    """Runs the command, and returns its exit status."""
    cli = argparse.ArgumentParser("keras-fed", description="Federated learning for any Keras model.")
    cli.add_argument("--version", action="version", version=f"keras_fed {__version__}")
    commands = cli.add_subparsers(dest="command", required=True, metavar="command")
    about = "Prints a new token for each client, one to a line, and stores their hashes. They cannot be shown again."
    token = commands.add_parser("token", help="make or revoke the tokens of a TaskStore's clients", description=about)
    token.add_argument("clients", nargs="+", metavar="client", help="a client's id, such as site-a")
    token.add_argument("--file", type=pathlib.Path, required=True, help="the file of hashes, which the store reads")
    token.add_argument("--revoke", action="store_true", help="remove their tokens, also from a store that runs")
    about = "Writes the worker for web pages, and LiteRT.js, into a folder that your site serves. It needs npm."
    browser = commands.add_parser("browser", help="write the files of the worker for web pages", description=about)
    browser.add_argument("folder", type=pathlib.Path, help="such as static/keras-fed")
    given = cli.parse_args(arguments)
    try:
        if given.command == "browser":
            print(f"Wrote {files.write(given.folder)}")
        elif given.revoke:
            token_file.revoke(given.file, *given.clients)
        else:
            print(*token_file.issue(given.file, *given.clients), sep="\n")
    except Error as error:
        print(f"keras-fed: {error}", file=sys.stderr)
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(main())
