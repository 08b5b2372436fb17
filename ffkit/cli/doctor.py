from typing import Any

import click

from .output import json_option, print_json, print_table


@click.command()
@click.option("--detector", default="yunet", metavar="NAME|FILE", help="The face detector to check.")
@click.option("--fetch", is_flag=True, help="Download YuNet's ONNX file from the Hugging Face hub.")
@json_option
def command(detector: str, fetch: bool, as_json: bool) -> None:
    """Check the installation: detect a face on each device, and extract a test video."""
    try:
        from ffkit.extract.diagnosis import diagnose_installation
    except Exception as error:  # a missing or mismatched binary library fails in many ways
        text = f"{type(error).__name__}: {error}. Try a fresh virtual environment."
        findings: list[dict[str, Any]] = [{"subject": "import", "text": text, "is_problem": True}]
    else:
        findings = list(map(vars, diagnose_installation(detector, fetch=fetch)))
    if as_json:
        print_json({"findings": findings})
    else:
        print_table(
            ["check", "result"], [(f["subject"], "PROBLEM: " * f["is_problem"] + f["text"]) for f in findings]
        )
    if any(finding["is_problem"] for finding in findings):
        raise SystemExit(1)
