import sys

from isoserve import cli
from vllm import __version__


def main() -> int:
    arguments = sys.argv[1:]
    if arguments in (["-v"], ["--version"]):
        print(__version__)
        return 0
    # Ours would take the name of vLLM's benchmark for a host.
    if arguments[:1] == ["bench"]:
        print("vllm: vLLM's benchmarks aren't here; see isoserve bench --help.", file=sys.stderr)
        return 1
    return cli.main(arguments)


if __name__ == "__main__":
    sys.exit(main())
