"""A video that the graph returns gets eager's strides right away, by a transposing kernel.

A causal model returns the last frames of each layer's input as its cache. Left as views until the run ends,
those would keep every one of those inputs alive.
"""

from typing import Any

from torch.fx import Graph

from compilefast.graph.nodes import emit, erase_unused, shape
from compilefast.ops.conv.transpose import laid_out
from compilefast.passes.conv.matchers import below_views, joined_frames, lies_channels_last


def lay_out_videos(graph: Graph) -> int:
    output = next(iter(reversed(graph.nodes)))
    returned: Any = output.args[0]
    matches = 0
    for index, strides in enumerate(output.meta.get("strides", ())):
        video = returned[index]
        if len(shape(video)) == 5 and any(map(lies_channels_last, parts := joined_frames(video))):
            # After the layer that reads them, so that the copy adds nothing to that layer's memory.
            readers = [user for part in parts for user in below_views(part).users if user is not output]
            max([video, *readers]).append(copy := emit(video, laid_out, strides, *parts))
            returned = [*returned[:index], copy, *returned[index + 1 :]]
            output.args = (returned,)
            erase_unused(video)
            matches += 1
    return matches
