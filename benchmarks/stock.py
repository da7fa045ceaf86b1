"""The baseline: insightface's `FaceAnalysis.get` and `norm_crop` with webdataset's `TarWriter`, a process per core."""

import multiprocessing
import os
import time
import warnings

SINGLE_THREAD_ENVIRONMENT = {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1", "ORT_DISABLE_TELEMETRY": "1"}


def create_face_analysis(pack_directory):
    """Return the fastest comparable `FaceAnalysis`: only detection and recognition, at default sizes, on one thread."""
    import cv2
    import onnxruntime
    from insightface.app import FaceAnalysis

    warnings.simplefilter("ignore", FutureWarning)
    cv2.setNumThreads(1)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    options.inter_op_num_threads = 1
    modules = ["detection", "recognition"]
    face_analysis = FaceAnalysis(
        str(pack_directory), allowed_modules=modules, providers=["CPUExecutionProvider"], sess_options=options
    )
    face_analysis.prepare(ctx_id=0)
    assert all(model.session.get_session_options().intra_op_num_threads == 1 for model in face_analysis.models.values())
    return face_analysis


def get_largest_face(faces):
    return max(faces, key=lambda face: (face.bbox[2:] - face.bbox[:2]).prod(), default=None)


def write_image_shard(pack_directory, images, shard_path):
    """Write the aligned crop of the largest face in each of `images`, and return the images per second."""
    import cv2
    from insightface.utils.face_align import norm_crop
    from webdataset import TarWriter

    face_analysis = create_face_analysis(pack_directory)
    start_s = time.perf_counter()
    image_count = 0
    with TarWriter(str(shard_path)) as writer:
        for image_count, image in enumerate(images, 1):
            face = get_largest_face(face_analysis.get(image))
            if face is not None:
                crop = cv2.imencode(".jpg", norm_crop(image, face.kps, 224))[1].tobytes()
                writer.write({"__key__": f"{image_count:08d}", "jpg": crop, "json": {"box": face.bbox.tolist()}})
    return image_count / (time.perf_counter() - start_s)


def write_photo_shard(pack_directory, photo_paths, shard_path):
    """Write a shard of the photos at `photo_paths`, and return the photos per second."""
    import cv2

    return write_image_shard(pack_directory, (cv2.imread(str(path)) for path in photo_paths), shard_path)


def write_clip_shard(pack_directory, clips, shard_path):
    """Write a shard of the frames of `clips`, and return the frames per second.

    Each clip is a video path, a start time in seconds and a frame count, so the baseline does not search for clips.
    """
    import cv2

    def iter_frames():
        for video_path, start_s, frame_count in clips:
            capture = cv2.VideoCapture(str(video_path), cv2.CAP_FFMPEG, [cv2.CAP_PROP_N_THREADS, 1])
            capture.set(cv2.CAP_PROP_POS_MSEC, 1000 * start_s)
            yield from (capture.read()[1] for _ in range(frame_count))

    return write_image_shard(pack_directory, iter_frames(), shard_path)


def measure_throughput(write_shard, pack_directory, inputs, output_directory, process_count):
    """Divide `inputs` among `process_count` processes that run `write_shard`, and return the total images per second.

    Startup time is excluded, which favors the baseline.
    """
    os.environ.update(SINGLE_THREAD_ENVIRONMENT)
    jobs = [
        (pack_directory, inputs[index::process_count], output_directory / f"stock-{index}.tar")
        for index in range(process_count)
    ]
    with multiprocessing.get_context("spawn").Pool(process_count) as pool:
        rates = pool.starmap(write_shard, jobs)
    for name in SINGLE_THREAD_ENVIRONMENT:
        del os.environ[name]
    return sum(rates)
