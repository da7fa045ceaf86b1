"""Measures the speed of `dsn`. Run it on an idle machine, after `dvc repro` with TVSum.

python benchmarks/summaries.py epoch       # the paper's variant, against a baseline that loops over episodes
python benchmarks/summaries.py summarize   # the whole command, on 720p videos of 1, 10 and 60 minutes
"""

import sys
import tempfile
import time
from fractions import Fraction
from itertools import islice
from pathlib import Path

import av
import numpy as np
import torch
from measure import REPOSITORY_ROOT, measure_command

from ageline.datasets.summaries.reader import SummaryReader
from ageline.schemas.methods.dsn import DsnSettings
from ageline.training.dsn.data import SummaryDataset, list_summary_folds
from ageline.training.dsn.losses import SummaryRewards
from ageline.training.dsn.train import DsnTrainer
from ageline.training.loop import CheckpointStore

EPOCH_COUNT = 5
FRAME_RATE = 30
SEGMENT_DURATION_S = 60


def compute_baseline_reward(features, actions):
    """Return the reward of one episode, computed from `features` by the paper's equations 2 to 5."""
    selected_indices = actions.nonzero()[:, 0]
    normalized_features = features / features.norm(dim=1, keepdim=True)
    dissimilarities = (1 - normalized_features @ normalized_features.T)[selected_indices][:, selected_indices]
    dissimilarities[(selected_indices[:, None] - selected_indices).abs() > 20] = 1
    diversity = dissimilarities.sum() / (len(selected_indices) * (len(selected_indices) - 1))
    return diversity + torch.exp(-torch.cdist(features, features)[:, selected_indices].min(dim=1).values.mean())


def train_baseline_policy(videos, split):
    """Train a policy on `split.train` for EPOCH_COUNT epochs, and score it on `split.val` after each."""
    train_features = [torch.from_numpy(frames.features) for frames, _ in videos.select_examples(split.train)]
    val_features = [torch.from_numpy(frames.features) for frames, _ in videos.select_examples(split.val)]
    lstm = torch.nn.LSTM(train_features[0].shape[1], 256, bidirectional=True)
    output_layer = torch.nn.Linear(512, 1)
    parameters = [*lstm.parameters(), *output_layer.parameters()]
    reward_baselines = np.zeros(len(train_features))
    optimizer = torch.optim.Adam(parameters, 1e-5, weight_decay=1e-5)
    for _ in range(EPOCH_COUNT):
        for row in np.random.default_rng(0).permutation(len(train_features)):
            probabilities = output_layer(lstm(train_features[row][:, None])[0]).sigmoid().ravel()
            loss = 0.01 * (probabilities.mean() - 0.5) ** 2
            distribution = torch.distributions.Bernoulli(probabilities)
            rewards = []
            for _ in range(5):
                actions = distribution.sample()
                rewards.append(compute_baseline_reward(train_features[row], actions).item())
                loss = loss - distribution.log_prob(actions).sum() * (rewards[-1] - reward_baselines[row]) / 5
            optimizer.zero_grad()
            loss.backward()
            torch.nn.utils.clip_grad_norm_(parameters, 5)
            optimizer.step()
            reward_baselines[row] = 0.9 * reward_baselines[row] + 0.1 * np.mean(rewards)
        with torch.no_grad():
            for features, (_, evaluator) in zip(val_features, videos.select_examples(split.val), strict=True):
                evaluator.compute_f_score(output_layer(lstm(features[:, None])[0]).sigmoid().ravel().numpy())


def check_baseline_reward(frames):
    """Assert that the baseline and `SummaryRewards` give the same reward to a random selection of `frames`."""
    actions = np.random.default_rng(0).random((1, len(frames))) < 0.5
    rewards = SummaryRewards(frames, 20)
    ageline_reward = (rewards.compute_diversity(actions) + rewards.compute_representativeness(actions))[0]
    baseline_reward = compute_baseline_reward(torch.from_numpy(frames.features), torch.from_numpy(actions[0]))
    assert abs(ageline_reward - baseline_reward) < 1e-3


def benchmark_training_epoch():
    settings = DsnSettings()
    reader = SummaryReader(REPOSITORY_ROOT / "data/dataset", sources=["tvsum"])
    default_thread_count = torch.get_num_threads()  # `SummaryDataset` sets it to 1.
    videos = SummaryDataset(reader, settings, REPOSITORY_ROOT / ".cache", "cpu")
    fold_splits = [fold.train_val_splits[0] for fold in list_summary_folds(videos.records, "tvsum", "canonical", 200)]
    variant = settings.paper.model_copy(update={"epochs": EPOCH_COUNT, "patience": None})
    check_baseline_reward(videos.examples[0].frames)

    def measure_epoch_duration(train_policies, fold_count, thread_count):
        torch.set_num_threads(thread_count)
        start_s = time.perf_counter()
        train_policies(fold_splits[:fold_count])
        return (time.perf_counter() - start_s) / EPOCH_COUNT / fold_count

    def train_ageline_policies(splits):
        trainer = DsnTrainer(videos, settings, CheckpointStore())
        list(trainer.train_ensembles([(variant, [split]) for split in splits]))

    def train_baseline_policies(splits):
        for split in splits:
            train_baseline_policy(videos, split)

    for frames, evaluator in videos.examples:  # Cache the annotators' summaries, so that neither timing includes them.
        evaluator.compute_f_score(frames.temporal_centrality)
    configurations = (("one core", 1, 1), ("all cores, four folds", 4, default_thread_count))
    for title, fold_count, baseline_thread_count in configurations:
        durations_s = [
            (
                measure_epoch_duration(train_ageline_policies, fold_count, 1),
                measure_epoch_duration(train_baseline_policies, fold_count, baseline_thread_count),
            )
            for _ in range(3)
        ]
        ageline_s, baseline_s = np.median(durations_s, axis=0)
        print(
            f"One epoch with validation, {title}: {ageline_s:.2f} s, baseline {baseline_s:.2f} s, "
            f"speed ratio {baseline_s / ageline_s:.2f}"
        )


def write_segment(output_path):
    """Write SEGMENT_DURATION_S of shots from real videos, scaled to 720p and panned, with noise and a sine tone."""
    rng = np.random.default_rng(0)
    source_paths = sorted((REPOSITORY_ROOT / "data/raw").glob("[ac]*/*.mp4"))
    noise = rng.integers(0, 5, (760, 1320, 3), np.uint8)
    frame_count = SEGMENT_DURATION_S * FRAME_RATE
    with av.open(str(output_path), "w") as output:
        video_stream = output.add_stream("libx264", FRAME_RATE, {"preset": "fast", "b": "3M"})
        audio_stream = output.add_stream("aac", 48000)
        video_stream.cctx.width = 1280
        video_stream.cctx.height = 720
        frame_index = 0
        while frame_index < frame_count:
            with av.open(str(rng.choice(source_paths))) as source:
                shot_length = min(rng.integers(60, 240), frame_count - frame_index)
                for frame in islice(source.decode(video=0), shot_length):
                    pan_x = frame_index % 40
                    noise_y = rng.integers(40)
                    pixels = frame.to_ndarray(width=1320, height=720, format="rgb24")[:, pan_x : pan_x + 1280]
                    noisy_pixels = pixels.clip(max=250) + noise[noise_y : noise_y + 720, :1280]
                    output.mux(video_stream.encode(av.VideoFrame.from_ndarray(noisy_pixels, "rgb24")))
                    tone = np.sin(np.arange(frame_index * 1600, (frame_index + 1) * 1600) / 20, dtype=np.float32) / 5
                    audio_frame = av.AudioFrame.from_ndarray(np.array([tone, tone]), "fltp", "stereo")
                    audio_frame.sample_rate = 48000
                    audio_frame.pts = frame_index * 1600
                    audio_frame.time_base = Fraction(1, 48000)
                    output.mux(audio_stream.encode(audio_frame))
                    frame_index += 1
        output.mux([*video_stream.encode(), *audio_stream.encode()])


def repeat_segment(segment_path, output_path, repeat_count):
    """Concatenate `repeat_count` copies of the video at `segment_path`, without re-encoding."""
    with av.open(str(output_path), "w") as output:
        for repeat_index in range(repeat_count):
            with av.open(str(segment_path)) as segment:
                streams = list(output.streams) or [
                    output.add_stream_from_template(stream) for stream in segment.streams
                ]
                for packet in segment.demux():
                    if packet.size and packet.pts >= 0 and packet.pts * packet.time_base < SEGMENT_DURATION_S:
                        timestamp_offset = round(repeat_index * SEGMENT_DURATION_S / packet.time_base)
                        packet.pts += timestamp_offset
                        packet.dts += timestamp_offset
                        packet.stream = streams[packet.stream.index]
                        output.mux(packet)


def benchmark_summarize_command():
    with tempfile.TemporaryDirectory() as directory:
        segment_path = Path(directory, "segment.mp4")
        video_path = Path(directory, "video.mp4")
        write_segment(segment_path)
        for minutes in (1, 10, 60):
            repeat_segment(segment_path, video_path, minutes)
            output_path = Path(directory, f"{minutes}.mp4")
            elapsed_s, peak_gb = measure_command(REPOSITORY_ROOT, "ageline", "summarize", video_path, "-o", output_path)
            print(
                f"{minutes} min at 720p: {elapsed_s:.1f} s, {60 * minutes / elapsed_s:.1f} times real time, "
                f"peak memory {peak_gb:.2f} GB"
            )


BENCHMARKS = {"epoch": benchmark_training_epoch, "summarize": benchmark_summarize_command}

if __name__ == "__main__":
    BENCHMARKS[sys.argv[1]]()
