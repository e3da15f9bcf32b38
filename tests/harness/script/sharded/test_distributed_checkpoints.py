import pytest

pytestmark = pytest.mark.full


def resume(misstep, python, *options, mistake=()):
    command = [python, "train.py", "fsdp2", "saves", *mistake]
    resumes = ("--resume", " ".join(command), "--filter", "restart*")
    return misstep("test", "--ranks", 2, *resumes, *options, "--", *command)


def test_a_sound_resume_holds_also_on_another_number_of_ranks(misstep, python, found):
    done = resume(misstep, python, "--against-ranks", 3)
    assert (done.code, found(done)) == (0, set()), done.out
    (resharded,) = (case for name, case in done.scenarios.items() if name.endswith("/resharded"))
    assert resharded["properties"]["resume-identical"] == "held"


@pytest.mark.parametrize(("mistake", "cause"), [("forgets-optimizer", "differs"), ("takes-torn", "cannot-resume")])
def test_a_mistake_is_found(misstep, python, found, mistake, cause):
    done = resume(misstep, python, mistake=[mistake])
    assert (done.code, found(done)) == (1, {f"error resume-identical {cause}"}), done.out
