"""One result on its way into a bucket.

Its parts go straight to uploads of the final keys, which publishing completes. An unfinished upload
cannot be read, so a result that must be read back first becomes objects in the work folder, and the
server then copies those into the final uploads.
"""

import time
from collections.abc import Generator, Iterable
from contextlib import AbstractContextManager, closing, nullcontext, suppress
from pathlib import PurePosixPath

from refold.basics.threads import ordered_map
from refold.containers.output import OutputFile
from refold.storage.block_cache import holding_at_most
from refold.storage.buckets import bucket_folder
from refold.storage.s3 import Listed, MissingError
from refold.tensors.tally import Tally
from refold.write.bucket.ledger import in_parallel
from refold.write.bucket.parts import Part, part_spans, segment_crcs, stream_parts
from refold.write.bucket.store import BucketStore, mark_of
from refold.write.journal import digest_of, tally_from_rows, tally_rows
from refold.write.plan import Plan
from refold.write.protocols import Filling
from refold.write.publishing import RESULT, final_files
from refold.write.resuming import CHANGED_SOURCE, note_carrying_on, reads_still_hold, touched_paths

_BYTES_IN_FLIGHT = 24 * 2**20  # or two parts, if those are more
_MOST_IN_FLIGHT = 4
_SOURCE_CACHE = 8 * 2**20  # smaller than usual, to leave room for the parts
_MOST_UNRECORDED, _SECONDS_BETWEEN_RECORDS = 128 * 2**20, 10.0
_COPIED_PART_BYTES = 256 * 2**20


class Upload:
    def __init__(
        self, store: BucketStore, destination: PurePosixPath, plan: Plan, job: str, read_back: bool
    ) -> None:
        self.store, self.ledger, self.plan = store, store.ledger, plan
        self.bucket, self.folder = self.ledger.bucket, f"{self.ledger.work}/{RESULT}"
        self.staged = read_back or any(map(_reads_other_files, plan.files))
        self.final_keys = [str(path) for path in final_files(plan, destination)]
        staged_keys = [f"{self.folder}/{file.name}" for file in plan.files]
        self.keys = staged_keys if self.staged else self.final_keys
        self.spans = [part_spans(file.size) for file in plan.files]
        self.order = sorted(range(len(plan.files)), key=lambda n: _reads_other_files(plan.files[n]))
        self.job = digest_of(job, self.keys, self.spans)

    @property
    def result(self) -> str:
        return self.bucket.url(self.folder if self.plan.in_folder else self.keys[0])

    def fill(self, filling: Filling) -> Tally:
        self._carry_on(filling)
        state, total = self.ledger.state, self.plan.size
        state.stamps = filling.stamps
        self.ledger.start_uploads(self._labels(self.keys))
        tally, progress = tally_from_rows(state.tally), filling.run.start_step(filling.label)
        sent = recorded = self._bytes_done()
        since = time.monotonic()

        def record() -> None:
            state.tally = tally_rows(tally)
            self.ledger.save(self.plan.reads.drain())

        for patched_late in (False, True):
            files = [
                n for n in self.order if _reads_other_files(self.plan.files[n]) == patched_late
            ]
            with self._source_cache(), closing(self._send(files, filling)) as parts:
                for size, counts in parts:
                    tally.update(counts)
                    state.parts_done, sent = state.parts_done + 1, sent + size
                    if progress:
                        progress(sent, total)
                    is_due = time.monotonic() - since > _SECONDS_BETWEEN_RECORDS
                    if is_due or sent - recorded >= min(_MOST_UNRECORDED, total // 8):
                        record()
                        recorded, since = sent, time.monotonic()
            if files:
                record()
            if self.staged:
                in_parallel(self._complete_staged, files)
        return tally

    def require_intact(self) -> None:
        self.ledger.require_ours()

    def sign(self) -> dict[str, str]:
        if self.staged:
            self.ledger.start_uploads(self._labels(self.final_keys))
            there = in_parallel(self.ledger.has_object, self.final_keys)
            numbers = [number for number, yes in enumerate(there) if not yes]
            copies = [(n, *part) for n in numbers for part in enumerate(self._final_spans(n))]
            in_parallel(self._copy, copies)
        return self._labels(self.final_keys)

    def publish(self, old_paths: list[PurePosixPath]) -> None:
        """Delete all that is old, and only then complete the uploads, so that the two never mix.

        A model does not open while a file of its weights is missing. So those are the first to go,
        and the last to arrive.
        """
        keys, files = self.final_keys, self.plan.files
        numbers = range(len(keys))
        parts = in_parallel(lambda n: self._uploaded_parts(keys[n], self._final_spans(n)), numbers)
        old, state = self.store.objects_at(old_paths), self.ledger.state
        for key in (keys[n] for n in numbers if parts[n] is None):  # which an earlier run completed
            old.pop(key, None)
        state.arriving, state.approved = keys, {key: old[key].etag for key in old}
        self.ledger.save()
        if len(keys) > 1 or list(old) != keys:  # or one step replaces it
            by_size = sorted(old, key=lambda key: -old[key].size)
            self.bucket.delete(by_size[:1])
            self.bucket.delete(by_size[1:])
        last = max(numbers, key=lambda n: files[n].size) if self.plan.in_folder else 0
        for batch in ([n for n in numbers if n != last], [last]):
            in_parallel(lambda n: self._complete(keys[n], parts[n]), batch)
        state.uploads, state.arriving = {}, []  # so there is nothing to abort or take back

    def _source_cache(self) -> AbstractContextManager[None]:
        """Shrink the cache, unless a transposed tensor would then be fetched for each tile."""
        tensors = (segment.tensor for file in self.plan.files for segment in file.segments)
        transposes = any(tensor.column_major for tensor in tensors)
        return nullcontext() if transposes else holding_at_most(_SOURCE_CACHE)

    def _carry_on(self, filling: Filling) -> None:
        """Keep the parts of an earlier run of this job, if the server has them and they hold."""
        ledger, state = self.ledger, self.ledger.state
        if state.job != self.job or not state.parts_done or not self._has_recorded_parts():
            return ledger.start_afresh(self.job)
        touched = touched_paths(state.stamps, filling.stamps)
        if touched and not reads_still_hold(ledger.logged_reads(), touched, filling.run):
            filling.notes.add("info", CHANGED_SOURCE)
            return ledger.start_afresh(self.job)
        return note_carrying_on(self._bytes_done(), 0, filling.notes)

    def _parts_done(self) -> dict[int, int]:
        """Return how many parts of each file the ledger has as sent."""
        done, left = {}, self.ledger.state.parts_done
        for number in self.order:
            done[number] = min(left, len(self.spans[number]))
            left -= done[number]
        return done

    def _bytes_done(self) -> int:
        return sum(
            self.spans[n][count - 1].stop for n, count in self._parts_done().items() if count
        )

    def _has_recorded_parts(self) -> bool:
        """Return whether the server still has them. A bucket's rule may abort old uploads."""
        done = self._parts_done()
        checks = [(self.keys[n], self.spans[n][: done[n]]) for n in self.order]
        checks += [(key, []) for key in self.final_keys if self.ledger.state.uploads.get(key)]
        try:
            in_parallel(lambda check: self._uploaded_parts(*check), checks)
        except MissingError:
            return False
        return True

    def _send(self, files: list[int], filling: Filling) -> Generator[tuple[int, Tally], None, None]:
        """Upload the missing parts of these files, and yield the size and the counts of each."""
        done, threads = self._parts_done(), filling.run.thread_count

        def parts() -> Generator[Part, None, None]:
            for number in files:
                if done[number] == len(self.spans[number]):
                    continue
                first, patches = done[number], self._patches(number, threads)
                yield from stream_parts(self.plan, number, first, patches, threads, filling.check)

        def send(part: Part) -> tuple[int, Tally]:
            key = self.keys[part.file]
            self.bucket.upload_part(key, self._upload_of(key), part.number, part.data)
            return len(part.data), part.tally

        largest = max((len(self.spans[number][0]) for number in files), default=1)
        at_once = min(_MOST_IN_FLIGHT, max(2, _BYTES_IN_FLIGHT // max(1, largest)))
        with closing(parts()) as stream:
            yield from ordered_map(send, stream, at_once, ahead=at_once - 1)

    def _patches(self, number: int, threads: int) -> Iterable[tuple[int, bytes]]:
        if (patch := self.plan.files[number].patch) is None:
            return ()
        written = bucket_folder(self.bucket.url(self.folder))
        return patch(written, segment_crcs(self.plan, number, threads))

    def _final_spans(self, number: int) -> list[range]:
        return part_spans(self.plan.files[number].size, _COPIED_PART_BYTES if self.staged else 0)

    def _copy(self, part: tuple[int, int, range]) -> None:
        file, number, span = part
        key, whole = self.final_keys[file], len(span) == self.plan.files[file].size
        self.bucket.copy_part(
            key, self._upload_of(key), number, self.keys[file], None if whole else span
        )

    def _complete_staged(self, number: int) -> None:
        key = self.keys[number]
        self._complete(key, self._uploaded_parts(key, self.spans[number]))

    def _complete(self, key: str, parts: list[Listed] | None) -> None:
        if parts is not None:
            try:
                self.bucket.complete_upload(key, self._upload_of(key), parts)
            except MissingError:  # as after a first try whose answer was lost
                if not self.ledger.has_object(key):
                    raise

    def _uploaded_parts(self, key: str, spans: list[range]) -> list[Listed] | None:
        """Return the parts for these spans, or None if the upload is complete already."""
        if self.ledger.has_object(key):
            return None
        with suppress(MissingError, KeyError):
            found = self.bucket.parts(key, self._upload_of(key))
            parts = [found[number] for number in range(len(spans))]
            if [part.size for part in parts] == [*map(len, spans)]:
                return parts
        raise MissingError(f"{self.bucket.url(key)}: its upload was aborted, or has lost parts.")

    def _upload_of(self, key: str) -> str:
        return self.ledger.state.uploads.get(key) or ""

    def _labels(self, keys: list[str]) -> dict[str, str]:
        """Return the label of each file: the token of this result, and in a folder its mark."""
        token = self.ledger.state.token
        return {
            key: f"{token} {mark_of(file.name)}" if self.plan.in_folder else token
            for key, file in zip(keys, self.plan.files, strict=True)
        }


def _reads_other_files(file: OutputFile) -> bool:
    """Return whether its patch rests on what was written, and not on the CRCs of its segments."""
    return file.patch is not None and not any(segment.crc for segment in file.segments)
