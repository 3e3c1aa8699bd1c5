import gc
import random
from dataclasses import replace

import torch

from optim import Options
from tests.helpers import Result, fixed
from zerostream.core.events import Delivery
from zerostream.serving.jobs import Stream
from zerostream.serving.service import Worker
from zerostream.workloads.speech import Speech
from zerostream.workloads.text import Text


def tensor_bytes(device):
    gc.collect()
    if device.type == "cuda":
        return torch.cuda.memory_allocated()
    return sum(held.nbytes for held in gc.get_objects() if type(held) is torch.Tensor)


def test_500_mixed_requests_end_with_level_memory_and_no_wrong_result(device, monkeypatch):
    on_gpu = device.type == "cuda"
    monkeypatch.setattr(torch.cuda, "is_available", lambda: on_gpu)
    model = "seeded" if on_gpu else "seeded-tiny"
    speech, text = Speech(model), Text(model)
    worker, chance = Worker({"speech": speech, "text": text}), random.Random(0)
    requests = [("speech", fixed(speech.request(words, seed=1), 2)) for words in ("Hello.", "Something longer.")]
    requests += [("text", fixed(text.request("Hi " * count, seed=count), 4)) for count in range(1, 6)]
    # A CPU would spend minutes compiling; `test_combinations` covers aoti there.
    sets = [options for options in Options.combinations() if on_gpu or not options.aoti]

    def output(name, request, options):
        return worker.workloads[name].join(Result.of(worker.run(Stream(name, request, options))).chunks)

    expected = {}
    for options in sets:  # all off comes first among each variant's wrappings
        variant = replace(options, steady_graph=False, predictor_graph=False)
        for index, job in enumerate(requests):
            if options == variant or index in (0, 2):
                expected.setdefault((index, variant), output(*job, options))
    level = tensor_bytes(device)

    for _ in range(500):
        index, options = chance.randrange(len(requests)), chance.choice(sets)
        if chance.random() < 0.25:
            name, request = requests[index]
            running = worker.run(Stream(name, request if name == "speech" else fixed(request, 200), options))
            next(event for event in running if isinstance(event, Delivery))
            running.close()
        else:
            variant = replace(options, steady_graph=False, predictor_graph=False)
            assert output(*requests[index], options) == expected[index, variant], options
    output(*requests[0], sets[0])  # by the end of this, a cancelled job has let go
    assert tensor_bytes(device) <= level
