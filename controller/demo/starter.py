"""The demo's mediocre Hopper policy. `python -m controller.demo.starter` trains it again."""

from pathlib import Path

from spar.task import Task

STARTER = Path(__file__).with_name("hopper.onnx")
HOPPER = Task(env="Hopper-v5").with_preset()

if __name__ == "__main__":
    from training.scratch import train_from_scratch

    STARTER.write_bytes(train_from_scratch(HOPPER, Path.cwd(), stop_at=720).graph)
