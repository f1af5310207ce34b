"""`fusedlab bench`: run the benchmark and print its tables."""

import argparse
import dataclasses
import json
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from typing import Any

import torch

from fusedlab.bench.suites import SUITES, machine
from fusedlab.cli.arguments import output_file, positive_number
from fusedlab.draw.tables import text_table

FORMAT_VERSION = 1


def register(subparsers: Any) -> None:
    parser = subparsers.add_parser("bench", help="time and measure the kit against stock PyTorch")
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu")
    parser.add_argument("--json", type=output_file, metavar="FILE", help="also write the tables")
    parser.add_argument("--suite", nargs="+", choices=SUITES, default=SUITES, help="default: all")
    parser.add_argument(
        "--seconds", type=positive_number, default=2.0, help="for each comparison (default: 2)"
    )
    parser.set_defaults(run=run, parser=parser)


def run(arguments: argparse.Namespace) -> int:
    if arguments.device == "cuda" and not torch.cuda.is_available():
        arguments.parser.error("--device cuda: PyTorch sees no CUDA device")
    about = machine(arguments.device)
    print("; ".join(f"{key}: {value}" for key, value in about.items()), flush=True)
    tables = {}
    for name in arguments.suite:
        # What an earlier suite has imported or compiled would slow each garbage collection.
        with ProcessPoolExecutor(1, get_context("spawn")) as process:
            table = process.submit(SUITES[name], arguments.device, arguments.seconds).result()
        print(f"\n{table.title}\n\n{text_table(table.columns, table.rows)}", flush=True)
        tables[name] = dataclasses.asdict(table)
    if arguments.json:
        report = {"format_version": FORMAT_VERSION, "machine": about, "tables": tables}
        arguments.json.write_text(json.dumps(report, indent=2) + "\n", encoding="utf-8")
    return 0
