"""Runs ONNX files, and tells which nodes our kernel ran. It needs only onnxruntime and numpy.

As a script, it runs the jobs of one pickle and writes their results to another. So the tests can
use a Python that has another ONNX Runtime, and no torch.
"""

import json
import pickle
import sys
import tempfile
from pathlib import Path


def run(file, feed, library=None, threads=2):
    """The first output, and the types of our nodes that ran whole. An inlined one leaves none."""
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    options.log_severity_level = 4  # An error is raised too.
    if library is not None:
        options.register_custom_ops_library(library)
    with tempfile.TemporaryDirectory() as folder:
        options.enable_profiling = True
        options.profile_file_prefix = str(Path(folder, "profile"))
        session = onnxruntime.InferenceSession(file, options, ["CPUExecutionProvider"])
        try:
            output = session.run(None, feed)[0]
        finally:
            events = json.loads(Path(session.end_profiling()).read_text())
    kernels = [event["args"]["op_name"] for event in events if "_kernel_time" in event["name"]]
    return output, [name for name in kernels if "DeformA" in name]


def run_or_fail(job):
    try:
        return run(*job)
    except Exception as error:
        return str(error)


if __name__ == "__main__":
    jobs = pickle.loads(Path(sys.argv[1]).read_bytes())
    Path(sys.argv[2]).write_bytes(pickle.dumps([run_or_fail(job) for job in jobs]))
