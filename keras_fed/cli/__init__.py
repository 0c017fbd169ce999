"""The `keras-fed` command. Only `site` imports Keras."""

import argparse
import pathlib
import sys
from collections.abc import Sequence
from typing import Any

from keras_fed.browser import files
from keras_fed.cli import operator, site
from keras_fed.core import token_file
from keras_fed.core.version import __version__
from keras_fed.errors import Error


def main(arguments: Sequence[str] | None = None) -> int:
    """Runs the command, and returns its exit status."""
    given = _parser().parse_args(arguments)
    try:
        given.act(given)
    except Error as error:
        print(f"keras-fed: {error}", file=sys.stderr)
        return 1
    return 0


def _parser() -> argparse.ArgumentParser:
    cli = argparse.ArgumentParser("keras-fed", description="Federated learning for any Keras model.")
    cli.add_argument("--version", action="version", version=f"keras_fed {__version__}")
    commands = cli.add_subparsers(dest="command", required=True, metavar="command")

    def command(name: str, act: Any, summary: str, about: str) -> argparse.ArgumentParser:
        added = commands.add_parser(name, help=summary, description=about)
        added.set_defaults(act=act)
        return added

    about = "Prints a new token for each client, one to a line, and stores their hashes. They cannot be shown again."
    token = command("token", _token, "make or revoke the tokens of a TaskStore's clients", about)
    token.add_argument("clients", nargs="+", metavar="client", help="a client's id, such as site-a")
    token.add_argument("--file", type=pathlib.Path, required=True, help="the file of hashes, which the store reads")
    token.add_argument("--operator", action="store_true", help="for people who watch and stop runs, and cannot train")
    token.add_argument("--revoke", action="store_true", help="remove their tokens, also from a store that runs")

    about = "Takes part in run after run with the data that a site's file names, until it is stopped."
    serve = command("site", site.serve, "run a site as a service", about)
    about = "Without a run, lists those that wait for this site. With one, approves it just as it was listed."
    approve = command("approve", site.approve, "list or approve the runs that wait for a site", about)
    for each in serve, approve:
        each.add_argument("file", type=pathlib.Path, metavar="SITE.toml", help="the site's file")
    approve.add_argument("run", nargs="?", help="a run's name, or the code that is listed with it")
    approve.add_argument("--reject", action="store_true", help="decline the run, or take its approval back")

    about = "Prints what the status page shows: the sites, for whom the run waits, the runs and the last events."
    status = command("status", operator.status, "print the status of a study", about)
    about = "Ends the run that is training after its round, and saves it in the study's folder."
    stop = command("stop", operator.stop, "stop a study's run, with a checkpoint", about)
    for each in status, stop:
        each.add_argument("url", help="the store's address, such as https://study.example.org:8470")
        about = f"a file with an operator's token, in place of the variable {operator.TOKEN_VARIABLE}"
        each.add_argument("--token-file", type=pathlib.Path, help=about)
        each.add_argument("--cafile", type=pathlib.Path, help="certificates to trust, in place of the public ones")
        each.add_argument("--insecure", action="store_true", help="allow plain HTTP beyond loopback")
    status.add_argument("--json", action="store_true", help="print all of it, as JSON")

    about = "Writes the worker for web pages, and LiteRT.js, into a folder that your site serves. It needs npm."
    browser = command("browser", _browser, "write the files of the worker for web pages", about)
    browser.add_argument("folder", type=pathlib.Path, help="such as static/keras-fed")
    return cli


def _token(given: argparse.Namespace) -> None:
    if given.revoke:
        token_file.revoke(given.file, *given.clients)
    else:
        print(*token_file.issue(given.file, *given.clients, operator=given.operator), sep="\n")


def _browser(given: argparse.Namespace) -> None:
    print(f"Wrote {files.write(given.folder)}")
