"""A program that says what is wrong with the grammar on its input, if anything.

It has a process of its own because a short schema can make llguidance overflow its stack, or work for years. Its
stack is smaller than that of the threads which will compile the grammar again.
"""

import os
import sys
import threading
import time

MAX_SECONDS, STACK_BYTES = 2, 2**20

if __name__ == "__main__":
    from llguidance import LLMatcher

    grammar, problems = sys.stdin.buffer.read().decode(), list[str]()
    threading.stack_size(STACK_BYTES)
    (thread := threading.Thread(target=lambda: problems.append(LLMatcher.validate_grammar(grammar)))).start()
    while thread.is_alive():
        thread.join(0.02)
        if time.process_time() > MAX_SECONDS:
            os._exit(1)
    sys.stdout.buffer.write(problems[0].encode())
