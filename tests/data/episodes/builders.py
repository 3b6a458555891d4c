"""Small robot datasets, written from the formats' descriptions. Every picture and number says which step it is of.

Each step has `numbered.code(episode, frame)`: `number_in` reads it from a picture, and it is the first
dimension of the state. The first dimension of the action is 0.5 more.
"""

import io
import json
from pathlib import Path

import av
import h5py
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from PIL import Image

from tests.data.episodes.numbered import CAMERAS, actions_of, pictures_of, state_of

V2_DATA = "data/chunk-{episode_chunk:03d}/episode_{episode_index:06d}.parquet"
V2_VIDEO = "videos/chunk-{episode_chunk:03d}/{video_key}/episode_{episode_index:06d}.mp4"
V3_DATA = "data/chunk-{chunk_index:03d}/file-{file_index:03d}.parquet"
V3_VIDEO = "videos/{video_key}/chunk-{chunk_index:03d}/file-{file_index:03d}.mp4"
TASKS = ("push the block", "open the drawer")


def _made(path):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    return Path(path)


def encoded(picture, kind="PNG"):
    Image.fromarray(picture).save(file := io.BytesIO(), kind)
    return file.getvalue()


def write_video(path, pictures, fps=10):
    with av.open(str(_made(path)), "w") as container:
        stream = container.add_stream("libx264", fps, options={"g": "4", "crf": "18", "threads": "1"})
        stream.height, stream.width = pictures[0].shape[:2]
        for picture in pictures:
            container.mux(stream.encode(av.VideoFrame.from_ndarray(picture, "rgb24")))
        container.mux(stream.encode())


def write_lerobot(
    root, lengths=(6, 5, 7), *, version="v2.1", dtype="video", cameras=CAMERAS, size=(32, 48), fps=10, first=0
):
    """Episodes from number `first`, with tasks from TASKS in turn. In v3.0, two episodes share a parquet file's one
    row group, and camera i changes its file after 3 + i episodes."""
    root, is_v3 = Path(root), version == "v3.0"
    features = {name: {"dtype": dtype, "shape": [*size, 3]} for name in cameras}
    features |= {"observation.state": {"dtype": "float32", "shape": [3]}, "action": {"dtype": "float32", "shape": [2]}}
    info = {"codebase_version": version, "fps": fps, "chunks_size": 1000, "features": features}
    info |= {"total_episodes": len(lengths), "total_frames": sum(lengths), "splits": {"train": f"0:{len(lengths)}"}}
    info |= {"data_path": V3_DATA if is_v3 else V2_DATA, "video_path": V3_VIDEO if is_v3 else V2_VIDEO}
    _made(root / "meta/info.json").write_text(json.dumps(info, indent=1))

    tables, videos, episodes = {}, {}, []
    for place, length in enumerate(lengths):
        number, steps = first + place, np.arange(length)
        fields = {"episode_index": number, "episode_chunk": number // 1000, "chunk_index": 0}
        columns = {"observation.state": list(state_of(number, length)), "action": list(actions_of(number, length))}
        columns |= {"timestamp": np.float32(steps / fps), "frame_index": steps, "episode_index": [number] * length}
        columns |= {"index": sum(lengths[:place]) + steps, "task_index": [place % 2] * length}
        episode = {"episode_index": number, "tasks": [TASKS[place % 2]], "length": length}
        episode |= {"data/chunk_index": 0, "data/file_index": place // 2} if is_v3 else {}
        for order, camera in enumerate(cameras):
            pictures = pictures_of(number, length, order, size)
            if dtype == "image":
                columns[camera] = [{"bytes": encoded(picture), "path": "frame.png"} for picture in pictures]
                continue
            file = place // (3 + order)
            video = videos.setdefault(info["video_path"].format(**fields, video_key=camera, file_index=file), [])
            where = {"chunk_index": 0, "file_index": file, "from_timestamp": len(video) / fps}
            video.extend(pictures)
            where["to_timestamp"] = len(video) / fps
            episode |= {f"videos/{camera}/{key}": value for key, value in where.items() if is_v3}
        tables.setdefault(info["data_path"].format(**fields, file_index=place // 2), []).append(pa.table(columns))
        episodes.append(episode)
    for path, parts in tables.items():
        pq.write_table(pa.concat_tables(parts), _made(root / path))
    for path, pictures in videos.items():
        write_video(root / path, pictures, fps)
    tasks = [{"task_index": number, "task": task} for number, task in enumerate(TASKS)]
    if is_v3:
        pq.write_table(pa.Table.from_pylist(tasks), root / "meta/tasks.parquet")
        pq.write_table(pa.Table.from_pylist(episodes), _made(root / "meta/episodes/chunk-000/file-000.parquet"))
    else:
        for name, rows in (("tasks", tasks), ("episodes", episodes)):
            (root / f"meta/{name}.jsonl").write_text("".join(f"{json.dumps(row)}\n" for row in rows))
    return root


def edit_info(root, change):
    """`change` alters the dictionary in place."""
    change(info := json.loads((path := Path(root) / "meta/info.json").read_text()))
    path.write_text(json.dumps(info))


def edit_table(path, columns):
    """Replaces or adds columns, and drops those given as None."""
    table = pq.read_table(path)
    merged = dict(zip(table.column_names, table.columns, strict=True)) | columns
    pq.write_table(pa.table({name: column for name, column in merged.items() if column is not None}), path)


def _write_episode(group, number, length, arrays, cameras, jpeg, size=(32, 48)):
    """`arrays` gives the names and widths of the actions and the state. `cameras` are in the model's order."""
    (actions, action_width), (state, state_width) = arrays.items()
    group[actions] = actions_of(number, length, action_width).astype(np.float64)
    group[state] = state_of(number, length, state_width).astype(np.float64)
    for order, name in enumerate(cameras):
        pictures = pictures_of(number, length, order, size)
        if not jpeg:
            group[name] = pictures
            continue
        cells = group.create_dataset(f"{name}_jpeg", (length,), h5py.vlen_dtype(np.uint8))
        for step, picture in enumerate(pictures):
            cells[step] = np.frombuffer(encoded(picture, "JPEG"), np.uint8)


def write_libero(root, lengths=(6, 5, 7), *, task="KITCHEN_SCENE3_turn_on_the_stove", jpeg=False):
    with h5py.File(_made(Path(root) / f"{task}_demo.hdf5"), "w") as file:
        for number, length in enumerate(lengths):
            group, cameras = file.create_group(f"data/demo_{number}"), ("obs/eye_in_hand_rgb", "obs/agentview_rgb")
            _write_episode(group, number, length, {"actions": 7, "robot_states": 9}, cameras, jpeg)
    return Path(root)


def write_robocasa(root, lengths=(6, 5, 7), *, task="close the door", jpeg=False):
    cameras = [f"obs/robot0_{name}_rgb" for name in ("eye_in_hand", "agentview_left", "agentview_right")]
    with h5py.File(_made(Path(root) / "CloseDoor/demo.hdf5"), "w") as file:
        for number, length in enumerate(lengths):
            (group := file.create_group(f"data/demo_{number}")).attrs["task_description"] = task
            _write_episode(group, number, length, {"actions": 12, "robot_states": 9}, cameras, jpeg)
            group["actions"][:, 7:] = [0, 0, 0, 0, -1]  # the base stands still
    return Path(root)


def write_rollout(root, number, length=6, *, success, layout="libero", task="turn on the stove", **options):
    """One file under rollouts/. The options are `jpeg` and `size`."""
    arrays, cameras = {"actions": 7, "proprio": 9}, ["wrist", "primary", "secondary"][: 2 + (layout == "robocasa")]
    if layout == "aloha":
        arrays, cameras = {"action": 14, "observations/qpos": 14}, ["wrist_left", "wrist_right", "primary"]
    with h5py.File(_made(Path(root) / f"rollouts/episode_{number}.hdf5"), "w") as file:
        file.attrs.update(success=success, task_description=task)
        _write_episode(
            file, number, length, arrays, [f"{name}_images" for name in cameras], **{"jpeg": True, **options}
        )
    return Path(root)


def write_aloha(root, lengths=(6, 5, 7), *, task="fold_shirt", videos=False, validation=1):
    """The last `validation` episodes go under val/."""
    names = ("cam_left_wrist", "cam_right_wrist", "cam_high")
    for number, length in enumerate(lengths):
        folder = Path(root) / task / ("val" if number >= len(lengths) - validation else "train")
        with h5py.File(_made(folder / f"episode_{number}.hdf5"), "w") as file:
            arrays = [] if videos else [f"observations/images/{name}" for name in names]
            _write_episode(file, number, length, {"action": 14, "observations/qpos": 14}, arrays, False)
            for order, name in enumerate(names if videos else ()):
                write_video(folder / f"episode_{number}_{name}.mp4", pictures_of(number, length, order), 25)
                file[f"observations/video_paths/{name}"] = f"episode_{number}_{name}.mp4"
    return Path(root)
