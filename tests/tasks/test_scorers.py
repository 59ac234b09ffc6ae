"""Each scorer, from a file's rows and a model's text to marks."""

import csv
from decimal import Decimal

import pytest
from hypothesis import given
from hypothesis import strategies as st

from raymerge import RaymergeError
from raymerge.tasks.scorers.mathematics import final_number
from tests.helpers import job_of_rows, plan_of, row_scores_of

ADD = 'def add(a, b):\n    """The sum."""\n'
ADD_TEST = "def check(candidate):\n    assert candidate(2, 3) == 5\n"
NO_COMMA, ENDS = "punctuation:no_comma", "startend:end_checker"


@pytest.fixture
def task_of(generation_job, tmp_path):
    def build(rows, **keys):
        job = job_of_rows(tmp_path, generation_job.parent / "base", rows, **keys)
        return plan_of(job, command="eval").tasks[0]

    return build


@pytest.mark.parametrize(
    ("text", "number"),
    [
        ("3 and 4 make 7.", "7"),
        ("She pays $1,250.50.", "1250.5"),
        ("The change is -$5", "-5"),
        ("That is 10-4", "4"),
        ("The sizes are 1,2,30", "30"),
        ("so .5 of it", "0.5"),
        ("#### 18\nQuestion: 4 more?", "18"),
        ("#### Step 1\nIt is 9", "9"),
        (r"\boxed{1{,}000} after 3 steps", "1000"),
        ("no idea", None),
    ],
)
def test_the_final_number(text, number):
    assert final_number(text) == (number and Decimal(number))


@given(
    st.decimals(-(10**9), 10**9, places=2), st.sampled_from(["{:f}", "{:,f}", "{:f}.", "{:f}0%"])
)
def test_any_number_is_found_however_it_is_written(number, form):
    assert final_number(f"From 12 and 7, it comes to {form.format(number)}") == number


def test_final_number_marks_by_value(task_of):
    task = task_of([{"prompt": "w1", "answer": "2 + 2 = 4, so\n#### 1,200"}], scorer="final-number")
    assert row_scores_of(task, ["First 4.\nThen 1200.0", "1200 or 4", ""]) == [1, 0, 0]
    with pytest.raises(RaymergeError, match=r"v\.jsonl:1: 'answer' has no number"):
        task_of([{"prompt": "w1", "answer": "four"}], scorer="final-number")


@pytest.mark.parametrize(
    ("answer", "right", "wrong"),
    [
        (r"\frac{1}{2}", r"It is $\boxed{0.5}$.", r"It is $\boxed{0.6}$."),
        ("x^2 + 2x + 1", "So $(x+1)^2$", "So $(x-1)^2$"),
        (r"Halve it to get $\boxed{\sqrt{8}}$.", r"\boxed{2\sqrt{2}}", r"\boxed{8}"),
    ],
)
def test_mathematical_equivalence(task_of, answer, right, wrong):
    task = task_of([{"prompt": "w1", "answer": answer}], scorer="math")
    assert row_scores_of(task, [right, wrong, ""]) == [1, 0, 0]


@pytest.mark.parametrize("answer", ["w2", "W2", "B", "b", 1, "1.0"])
@pytest.mark.parametrize("choices", [["w1", "w2"], "['w1', 'w2']", {"text": ["w1", "w2"]}])
def test_a_choice_is_named_by_text_letter_or_index(task_of, answer, choices):
    task = task_of(
        [{"prompt": "w5", "choices": choices, "answer": answer}], scorer="multiple-choice"
    )
    assert task.examples["validation"][0].answer == 1


@pytest.mark.parametrize(
    ("answer", "choices"),
    [("1.00", ["w6", "w7"]), ("1e+00", ["w6", "w7"]), ("3.0", [2, 3]), ("0.0", ["w6", 0])],
)
def test_a_number_names_the_same_choice_however_it_was_saved(task_of, answer, choices):
    rows = [{"prompt": "w5", "choices": choices, "answer": answer}]
    assert task_of(rows, scorer="multiple-choice").examples["validation"][0].answer == 1


def test_an_index_is_refused_where_the_choices_are_numbers(task_of):
    with pytest.raises(RaymergeError, match=r"v\.jsonl:1: the answer '1' isn't a choice"):
        task_of([{"prompt": "w5", "choices": [2, 3], "answer": 1}], scorer="multiple-choice")


def test_code_completes_its_prompt(task_of):
    task = task_of([{"prompt": ADD, "test": ADD_TEST, "entry_point": "add"}], scorer="code")
    right = ["    return a + b\n", "    return a + b\nprint(unknown)", "    return a + b\n```\nSo."]
    wrong = ["    return a - b\n", "    return (", "", "    exit(0)"]
    assert row_scores_of(task, right + wrong) == [1] * len(right) + [0] * len(wrong)


def test_code_is_taken_from_a_fenced_reply(task_of):
    rows = [
        {"prompt": "Write add.", "test_list": ["assert add(1, 1) == 2", "assert add(1, 2) == 3"]}
    ]
    task = task_of(rows, scorer="code", columns={"tests": "test_list"})
    fenced = "Here:\n```python\ndef add(a, b):\n    return {}\n```\nDone."
    assert row_scores_of(task, [fenced.format("a + b"), fenced.format("2")]) == [1, 0]


def test_code_runs_only_if_the_job_opts_in(generation_job, tmp_path):
    rows = [{"prompt": ADD, "test": "assert True"}]
    job = job_of_rows(tmp_path, generation_job.parent / "base", rows, scorer="code")
    with pytest.raises(RaymergeError, match="run_code: true"):
        plan_of(job, {"run_code": None}, "eval")


@pytest.mark.parametrize("form", ["jsonl", "csv"])
def test_every_instruction_must_be_kept(task_of, tmp_path, form):
    row = {"prompt": "w1", "instruction_id_list": [NO_COMMA, ENDS]}
    row["kwargs"] = [{"end_phrase": None}, {"end_phrase": "Bye."}]
    rows = [row]
    if form == "csv":
        with (rows := tmp_path / "rows.csv").open("w") as file:
            csv.writer(file).writerows([row, row.values()])
    task = task_of(rows, scorer="instructions")
    assert row_scores_of(task, ["Yes.\nBye.", "Yes, bye.", "Yes.", ""]) == [1, 0, 0, 0]


def test_a_faulty_instruction_is_refused_by_line(task_of):
    with pytest.raises(RaymergeError, match=rf"v\.jsonl:1: no instruction.*{NO_COMMA}"):
        task_of(
            [{"prompt": "w1", "instruction_id_list": ["punctuation:nocomma"]}],
            scorer="instructions",
        )
    row = {"prompt": "w1", "instruction_id_list": [ENDS], "kwargs": [{"ending": "x"}]}
    with pytest.raises(RaymergeError, match=r"v\.jsonl:1: 'kwargs' doesn't fit"):
        task_of([row], scorer="instructions")


def own_function(folder, body):
    (folder / "own.py").write_text(f"def mark(reply, row):\n    {body}\n")
    return {"name": "python", "function": f"{folder / 'own.py'}:mark"}


def test_the_users_function_is_given_the_whole_row(task_of, tmp_path):
    worker = own_function(tmp_path, "return sum(w in reply for w in row['words']) / row['of']")
    task = task_of([{"prompt": "w1", "words": ["a", "b"], "of": 4}], scorer=worker)
    assert row_scores_of(task, ["a b", "b", "c"]) == [0.5, 0.25, 0]


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("return row['absent']", r"own\.py:2: KeyError: 'absent', on the reply 'text'"),
        ("return None", "mark returned None"),
        ("return float('nan')", "mark returned nan"),
        ("return (", r"own\.py.*SyntaxError"),
    ],
)
def test_a_faulty_function_is_blamed(task_of, tmp_path, body, message):
    with pytest.raises(RaymergeError, match=message):
        row_scores_of(task_of([{"prompt": "w1"}], scorer=own_function(tmp_path, body)), ["text"])


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"scorer": "final_numbr"}, "final-number"),
        ({"scorer": "refusal"}, "needs a `judge`"),
        ({"scorer": {"name": "math", "time": 3}}, "`time` belongs to code"),
        ({"scorer": {"name": "python", "function": "absent.py:f"}}, "there is no file"),
        ({"template": "Q:"}, r"add \{prompt\}"),
        ({"shots": 2}, "shots need rows"),
    ],
)
def test_keys_that_cannot_work_are_refused(task_of, keys, message):
    with pytest.raises(RaymergeError, match=message):
        task_of([{"prompt": "w1", "answer": "1"}], **keys)
