"""What a CUDA graph means to the code around it, on the CPU: the same memory at every replay."""

from compilefast.runtime import execution, runner


class Graph:
    def __init__(self, function):
        self._function = function
        self.outputs = [output.clone() for output in function()]
        for output in self.outputs:  # a capture computes nothing
            output.fill_(float("nan") if output.is_floating_point() else 0)

    def replay(self):
        for static, value in zip(self.outputs, self._function(), strict=True):
            static.copy_(value)


def capture(function, site, sibling):
    graph = Graph(function)
    return graph, graph.outputs


def install(monkeypatch):
    monkeypatch.setattr(execution, "capture", capture)
    monkeypatch.setattr(
        execution, "can_capture", lambda program, call: "layer" not in program.stages.step_ops
    )
    monkeypatch.setattr(runner, "OwnStream", lambda device, priority: None)
