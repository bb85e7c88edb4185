"""Reading a file of problems. The layout of each row is told by its fields."""

from pathlib import Path

from caft.environment.coding.layouts.benchmarks import humaneval, is_leetcode, leetcode, mbpp
from caft.environment.coding.layouts.evalplus import evalplus
from caft.environment.coding.layouts.fields import entry_point_in, question_in, refuse_hint, tests_in
from caft.environment.coding.layouts.verl import verl
from caft.environment.coding.task import Task
from caft.errors import CaftError
from caft.reading import Record, read_records


def read_tasks(path: Path) -> dict[str, Task]:
    """The problems of a file by id, in its order."""
    tasks: dict[str, Task] = {}
    places: dict[str, str] = {}
    for number, record in enumerate(read_records(path)):
        task = _task_of(record, number)
        if task.id in tasks:
            field = next((name for name in ("id", "task_id") if record.has(name)), "extra_info")
            raise record.fault(field, f"repeats {task.id!r}, which {places[task.id]} has too")
        tasks[task.id], places[task.id] = task, record.where.removeprefix(f"{path}, ")
    if not tasks:
        raise CaftError(f"{path}: holds no problems")
    return tasks


def _task_of(record: Record, number: int) -> Task:
    with_tests = [field for field in ("tests", "gt_answer", "test", "test_list") if record.has(field)]
    match with_tests:
        case ["tests"] if not record.has("reward_model") or record.has("question"):
            return _ours(record)
        case ["gt_answer"]:
            return _upstream(record)
        case _ if record.has("reward_model") and isinstance(record.fields.get("prompt"), list):
            return verl(record, number)
        case ["test"] | [] if record.has("base_input"):
            return evalplus(record)
        case ["test"]:
            return leetcode(record) if is_leetcode(record) else humaneval(record)
        case ["test_list"] | ["test", "test_list"]:
            return mbpp(record)
        case [first, second, *_]:
            raise record.fault(first, f"and field {second!r} both hold tests; keep one")
    raise CaftError(
        f"{record.where}: not a problem, as no field holds tests: 'tests' (ours), 'gt_answer' (upstream's), 'test' "
        "(HumanEval's or LeetCodeDataset's), 'test_list' (MBPP's), 'base_input' (EvalPlus's) or 'reward_model' "
        f"(verl's). Its fields are {', '.join(map(repr, record.fields))[:200]}"
    )


def _ours(record: Record) -> Task:
    if not record.text("question").strip():
        raise record.fault("question", "is empty")
    return Task(
        id=record.id("id"),
        question=record.text("question"),
        entry_point=entry_point_in(record, "entry_point"),
        tests=tests_in(record, "tests"),
        setup=record.text("setup", ""),
        solution=record.text("solution", ""),
    )


def _upstream(record: Record) -> Task:
    refuse_hint(record)
    return Task(
        id=record.id("id"),
        messages=question_in(record, "prompt"),
        entry_point=entry_point_in(record, "func_name"),
        tests=tests_in(record, "gt_answer"),
        setup=record.text("setup_code", ""),
        solution=record.text("canonical_solution", ""),
    )
