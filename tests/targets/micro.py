"""Runs in the child process: a model on tflite-micro."""


def run_on_micro(content, inputs, output_count, arena_bytes=256 << 20):
    from tflite_micro.python.tflite_micro.runtime import Interpreter

    interpreter = Interpreter.from_bytes(content, arena_size=arena_bytes)
    for index, array in enumerate(inputs):
        interpreter.set_input(array, index)
    interpreter.invoke()
    return [interpreter.get_output(index) for index in range(output_count)]
