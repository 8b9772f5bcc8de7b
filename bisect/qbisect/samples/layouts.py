"""Tell how the samples under a path are laid out, and list them without reading them."""

import re
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from qbisect.errors import InputError, listing
from qbisect.job.sample_options import SampleOptions
from qbisect.samples.arrays import reading
from qbisect.samples.feeds import check_count, file_sample, stacked_samples
from qbisect.samples.fitting import check_axis_order
from qbisect.samples.images import is_image
from qbisect.samples.labels import holds_labels
from qbisect.samples.lists import is_list, list_lines, listed_files
from qbisect.samples.names import format_of, is_stray, is_system_file, key_for, natural_order
from qbisect.samples.records import InputSpec, SampleSet
from qbisect.samples.spools import SPOOL_SUFFIX, preprocessed_samples, spooled_samples
from qbisect.wording import tr

FEW = 8  # fewer files beside folders of samples are a cover or a chart

Rows = list[list[Path]]  # the files of each sample


def find_samples(path: Path, inputs: Sequence[InputSpec], options: SampleOptions) -> SampleSet:
    with reading(path):
        if not path.exists():
            raise InputError(f"{path}: does not exist. Give a folder of samples, a stacked array or a list file.")
        if path.is_dir():
            found = _from_folder(path, inputs, options)
        elif path.suffix == SPOOL_SUFFIX:
            found = SampleSet(tuple(spooled_samples(path, inputs, options)), (), (path,))
        elif format_of(path) in ("npy", "npz") and not options.preprocess:
            found = SampleSet(tuple(stacked_samples(path, inputs, options)), (), (path,))
        elif is_list(path, options):
            found = _from_list(path, inputs, options)
        else:
            found = _from_rows(path.parent, [[path]], inputs, options)
    if not found.samples:
        raise InputError(
            " ".join([f"{path}: holds no samples.", *found.notes])
            + " Give the folder that holds the .npy, .npz, raw or image files, or a list file's own path."
        )
    return found


def _from_rows(root: Path, rows: Rows, inputs: Sequence[InputSpec], options: SampleOptions) -> SampleSet:
    check_count(root, len(rows))
    names = [row[0].relative_to(root) if row[0].is_relative_to(root) else row[0] for row in rows]
    files = tuple(dict.fromkeys(file for row in rows for file in row))
    if options.preprocess:
        named = {name.as_posix(): row[0] for name, row in zip(names, rows, strict=True)}
        return SampleSet(tuple(preprocessed_samples(options.preprocess, named, inputs, options)), (), files)
    samples = [file_sample(name.as_posix(), row, inputs, options) for name, row in zip(names, rows, strict=True)]
    if options.layout is None and samples and format_of(rows[0][0]) == "raw" and not is_image(rows[0][0]):
        feed = samples[0].read()
        for spec in inputs:
            check_axis_order(feed[spec.name], spec, rows[0][0])
    return SampleSet(tuple(samples), (), files)


def _from_list(path: Path, inputs: Sequence[InputSpec], options: SampleOptions) -> SampleSet:
    lines = list_lines(path)
    check_count(path, len(lines))
    found = _from_rows(path.parent, [listed_files(path, *line, inputs, options) for line in lines], inputs, options)
    return SampleSet(found.samples, found.notes, (path, *found.files))


def _from_folder(folder: Path, inputs: Sequence[InputSpec], options: SampleOptions) -> SampleSet:
    entries = _entries(folder)
    notes = []
    data_sets = [
        entry for entry in entries if re.fullmatch(r"test_data_set_\d+", entry.name.lower()) and entry.is_dir()
    ]
    if data_sets or any(entry.name.lower() == "input_0.pb" for entry in entries):
        rows = [_data_set_files(data_set) for data_set in data_sets or [folder]]
    elif not options.preprocess and (input_folders := _input_folders(folder, entries, inputs)):
        rows = _pair(input_folders)
        if any(len({file.stem for file in row}) > 1 for row in rows):
            notes.append(
                tr(
                    "File names differ between the inputs' folders in {folder}, so they are paired in order.",
                    folder=folder,
                )
            )
        entries += [entry for input_folder in input_folders for entry in _entries(input_folder)]
    else:
        files = _sample_files(folder, bool(options.preprocess))
        classes = [entry for entry in entries if entry.is_dir() and not is_system_file(entry)]
        below = _class_files(folder, classes, bool(options.preprocess)) if len(files) < FEW and len(classes) > 1 else []
        if len(below) > len(files):
            files = below
            notes.append(tr("The samples are taken from the folders in {folder}.", folder=folder))
            entries += [entry for each in classes for entry in _entries(each)]
        rows = [[file] for file in files]
    found = _from_rows(folder, rows, inputs, options)
    used = {part for file in found.files for part in (file, *file.parents)}
    used |= {entry for entry in set(entries) - used if options.labels and holds_labels(entry, options.labels)}
    if skipped := [entry.relative_to(folder).as_posix() for entry in entries if entry not in used]:
        notes.append(tr("Skipped in {folder}: {names}.", folder=folder, names=listing(skipped)))
    return SampleSet(found.samples, (*notes, *found.notes), found.files)


def _entries(folder: Path) -> list[Path]:
    with reading(folder):
        return sorted(folder.iterdir(), key=natural_order)


def _sample_files(folder: Path, any_kind: bool = False) -> list[Path]:
    # A broken link is kept, so that reading it reports it.
    entries = [entry for entry in _entries(folder) if entry.is_file() or not entry.exists()]
    files = [entry for entry in entries if not is_stray(entry)]
    if any_kind:  # text files are samples too, unless they go with other files, as transcripts and boxes do
        stems = {file.stem for file in files}
        texts = [entry for entry in entries if entry.stem not in stems and not is_stray(entry, texts_too=False)]
        for suffix, count in Counter(text.suffix.lower() for text in texts).most_common(1):
            if count > len(files):
                return [text for text in texts if text.suffix.lower() == suffix]
    counts = Counter(format_of(file) for file in files)
    if counts["raw"] < max(counts.values(), default=0):  # a few files of unknown suffix among known ones are strays
        del counts["raw"]
    if len(counts) > 1 and not any_kind:
        examples = {format_of(file): file.name for file in files if format_of(file) in counts}
        raise InputError(
            f"{folder}: mixes kinds of sample, such as {listing(examples.values())}. "
            "Keep one kind in the folder, or name the samples in a list file."
        )
    return [file for file in files if format_of(file) in counts]


def _class_files(folder: Path, classes: Sequence[Path], any_kind: bool) -> list[Path]:
    """From a folder for each class. Raw files are left out: any folder of folders would seem to hold some."""
    files = [file for each in classes for file in _sample_files(each, any_kind)]
    if any_kind:  # such as a folder of sounds beside one of their transcripts
        return [file for file in files if not is_stray(file)] or files
    files = [file for file in files if format_of(file) != "raw"]
    if len(examples := {format_of(file): file.relative_to(folder) for file in files}) > 1:
        raise InputError(f"{folder}: mixes kinds of sample, such as {listing(examples.values())}. Keep one kind.")
    return files


def _data_set_files(folder: Path) -> list[Path]:
    files = [entry for entry in _entries(folder) if re.fullmatch(r"input_\d+\.pb", entry.name.lower())]
    if not files:
        raise InputError(f"{folder}: holds no input_0.pb. Add the inputs, or remove the folder.")
    return files


def _input_folders(folder: Path, entries: Sequence[Path], inputs: Sequence[InputSpec]) -> list[Path]:
    """A folder for each input, or none at all."""
    folders = {entry.name: entry for entry in entries if entry.is_dir()}
    for spec in inputs:  # a name with '/' in it may have become nested folders
        parts = [part for part in spec.name.split("/") if part]
        if len(parts) > 1 and ".." not in parts and folder.joinpath(*parts).is_dir():
            folders[spec.name] = folder.joinpath(*parts)
    found = {spec.name: folders[key] for spec in inputs if (key := key_for(spec, folders)) is not None}
    if not found or any(format_of(entry) != "raw" and not is_stray(entry) for entry in entries):
        return []
    if len(set(found.values())) < len(inputs):
        missing = listing(spec.name for spec in inputs if spec.name not in found) or listing(found)
        raise InputError(f"{folder}: has no folder for the input {missing}. Add one under the input's exact name.")
    return list(found.values())


def _pair(input_folders: Sequence[Path]) -> Rows:
    columns = [_sample_files(folder) for folder in input_folders]
    if len({len(column) for column in columns}) > 1:
        counts = listing(f"{folder} ({len(files)})" for folder, files in zip(input_folders, columns, strict=True))
        raise InputError(f"{counts}: the numbers of samples differ. Give every input one file for each sample.")
    return [list(row) for row in zip(*columns, strict=True)]
