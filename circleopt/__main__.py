from circleopt.cli import run

run()
