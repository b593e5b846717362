"""Runs in the child process: other makers' runtimes, for a second opinion on our files."""


def run_on_onert(path, inputs):
    from onert import infer

    return infer.session(path, "cpu").infer(list(inputs))


def run_on_micro(path, inputs, output_count):
    from tflite_micro.python.tflite_micro.runtime import Interpreter

    interpreter = Interpreter.from_file(path, arena_size=16 << 20)
    for index, array in enumerate(inputs):
        interpreter.set_input(array, index)
    interpreter.invoke()
    return [interpreter.get_output(index) for index in range(output_count)]
