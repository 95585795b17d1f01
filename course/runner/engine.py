"""The papermill engine: a private kernel, capped output, a deadline and the correct status for each cell."""

import ast
import asyncio
import json
import math
import os
import signal
import subprocess
import tempfile
import time
from collections.abc import Callable, Mapping
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil
from nbclient import NotebookClient
from nbclient.exceptions import CellExecutionError, CellTimeoutError, DeadKernelError
from nbformat import NotebookNode
from nbformat.v4 import output_from_msg

from course.credentials.tokens import mask
from course.errors import STOPPED, CourseError
from course.runner import conversion, inside, kernels, logs, notebooks, outputs, parameters, results
from course.runner.inside import MODULE
from course.runner.record import SAVE_SECONDS, Record
from course.runner.signals import Relay

_SUCCESS = ("", "0", "None", "False")  # as arguments of sys.exit


@dataclass(frozen=True)
class Outcome:
    notebook: NotebookNode
    failure: str | None  # names the cell and what went wrong
    resumable: bool = False  # the notebook saved its work and stopped, and asks to be run again
    remark: str = "Every cell ran."  # if there is no failure


class _Exited(Exception):
    """The notebook ended itself, with success."""


class _Client(NotebookClient):
    def __init__(
        self,
        record: Record,
        given: parameters.Applied,
        deadline: float,
        relay: Relay | None,
        log: outputs.Log,
        **settings: Any,
    ) -> None:
        super().__init__(record.nb, record_timing=False, **settings)
        self._record, self._given, self._deadline, self._relay, self._log = record, given, deadline, relay, log
        # A lesson's cells are tagged raises-exception only so that JupyterLab gets past a skipped exercise.
        self.force_raise_errors = "course" in record.nb.metadata
        self.iopub_timeout = 60  # nbclient's 4 s lose the end of a long output on a busy machine
        self._relaying = ExitStack()
        self.on_notebook_complete = lambda notebook: self._relaying.close()
        self.timeout_func = lambda cell: (
            None if deadline == math.inf else max(1, math.ceil(deadline - time.monotonic()))
        )
        self._spent = 0  # characters of the current cell's output
        self._tail: outputs.Tail | None = None
        self._bars: dict[str, NotebookNode] = {}  # the outputs that show a widget's progress bar, by its id
        self.current = 0
        self.started = self.too_many_metrics = False

    async def async_start_new_kernel(self, **kwargs: Any) -> None:
        if self._relay:
            # nbclient's own handler would kill the kernel in the middle of its checkpoint.
            asyncio.get_running_loop().remove_signal_handler(signal.SIGTERM)
            self._relay.listen()
        await super().async_start_new_kernel(**kwargs)

    async def async_start_new_kernel_client(self) -> Any:
        client = await super().async_start_new_kernel_client()
        for module in (conversion, inside):
            await self._ask(f"exec({Path(str(module.__file__)).read_text(encoding='utf-8')!r}, vars({MODULE}))")
        pid = await self._ask(f"{MODULE}.prepare(get_ipython())")
        if self._relay and pid:
            # A launcher may stand between us and Python, and a container may number its processes afresh.
            launcher = psutil.Process(self.km.provisioner.pid)  # type: ignore[union-attr]
            below = {process.pid for process in launcher.children(recursive=True)}
            self._relaying.enter_context(self._relay.to(pid if pid in below else launcher.pid))
        self.started = True
        return client

    async def _ask(self, expression: str) -> Any:
        """The value of an expression in the kernel, or None if it has none, as in a kernel that is not Python."""
        assert self.kc
        request = self.kc.execute("", silent=True, user_expressions={"value": expression}, stop_on_error=False)
        reply = await self.async_wait_for_reply(request)
        answer = (reply or {}).get("content", {}).get("user_expressions", {}).get("value", {})
        return ast.literal_eval(answer["data"]["text/plain"]) if answer.get("status") == "ok" else None

    async def async_execute_cell(self, cell: NotebookNode, cell_index: int, *args: Any, **kwargs: Any) -> Any:
        try:
            await self._execute(cell, cell_index, *args, **kwargs)
        except _Exited:
            await self._finish()
            raise
        except CellExecutionError:
            with suppress(DeadKernelError, CellTimeoutError):
                await self._ask(f"{MODULE}.finish()")
            raise
        if any(cell is tagged for tagged in self._given.cells):
            await self._note_parameters(cell)
        if cell_index == len(self.nb.cells) - 1:
            await self._finish()
        return cell

    async def _note_parameters(self, cell: NotebookNode) -> None:
        if answer := await self._ask(f"{MODULE}.parameters(globals(), {self._given.names!r})"):
            self.nb.metadata.papermill["parameters"], code = json.loads(answer)
            self._given.record_deferred(cell, code)

    async def _finish(self) -> None:
        metrics, others = json.loads(await self._ask(f"{MODULE}.metrics(globals())") or "[{}, []]")
        results.note(self.nb, metrics=metrics or {})
        self.too_many_metrics = metrics is None
        if others:
            self._log.add(
                "", f"These are not single values, so they are not kept as metrics: {', '.join(others)[:500]}\n"
            )
        await self._ask(f"{MODULE}.finish()")

    async def _execute(self, cell: NotebookNode, cell_index: int, *args: Any, **kwargs: Any) -> None:
        self.current, self._spent, self._tail = cell_index, 0, None
        if time.monotonic() > self._deadline:
            raise CellTimeoutError
        if "skip-execution" in notebooks.tags(cell):
            cell.metadata.papermill["status"] = "skipped"
            return
        if cell.cell_type == "code":
            self._log.add("", f"--- cell {cell_index + 1} of {len(self.nb.cells)}\n")
        self._record.cell_start(cell, cell_index)
        self._save_if_due()
        saving = asyncio.create_task(self._keep_saving())
        try:
            await super().async_execute_cell(cell, cell_index, *args, **kwargs)
        except BaseException as error:
            if isinstance(error, CellExecutionError) and error.ename == "SystemExit" and error.evalue in _SUCCESS:
                raise _Exited from None
            self._record.cell_exception(cell, cell_index)
            raise
        finally:
            saving.cancel()
            self._append_tail()
            self._log.end_cell()
            self._record.cell_complete(cell, cell_index)

    async def _keep_saving(self) -> None:
        """While a long, silent cell runs."""
        while True:
            await asyncio.sleep(SAVE_SECONDS / 4)
            self._save_if_due()

    def _save_if_due(self) -> None:
        if self._record.due:
            self._append_tail()
            self._record.autosave()
        self._log.show_if_due()

    def _append_tail(self) -> None:
        if self._tail and (shown := self.nb.cells[self.current].outputs):  # unless the cell has cleared them
            self._tail.put_into(shown)
        for id, output in self._bars.items():
            if (text := outputs.bar_text(id, self.widget_state)) != output.data.get("text/plain"):
                output.data["text/plain"] = text
                self._log.redraw(id, text)

    def process_message(self, msg: dict[str, Any], cell: NotebookNode, cell_index: int) -> Any:
        self._record.save()
        self._save_if_due()  # while messages keep arriving, the timer does not run
        return super().process_message(msg, cell, cell_index)

    def output(self, outs: list[NotebookNode], msg: dict[str, Any], display_id: str | None, cell_index: int) -> Any:
        content, kind = msg["content"], msg["msg_type"]
        if content.get("ename") == "SystemExit" and content["evalue"] in _SUCCESS:
            return None
        widget = content.get("data", {}).get(outputs.WIDGET, {}).get("model_id", "")
        is_bar = bool(outputs.bar_text(widget, self.widget_state))
        if not is_bar:
            self._log.add(content.get("name", ""), content["text"] if kind == "stream" else outputs.as_text(content))
        if self.output_hook_stack[msg["parent_header"].get("msg_id")]:  # it belongs to an Output widget
            return super().output(outs, msg, display_id, cell_index)
        if self.clear_before_next_output:
            self.clear_output(outs, msg | {"content": {}}, cell_index)
            self.clear_before_next_output = False
        if not outs:
            self._spent, self._tail = 0, None
        size = len(content["text"] if kind == "stream" else str(content))
        if not self._tail and self._spent + size > outputs.START_LIMIT:
            if kind == "stream":
                outputs.add_text(outs, content | {"text": content["text"][: outputs.START_LIMIT - self._spent]})
                msg = msg | {"content": content | {"text": content["text"][outputs.START_LIMIT - self._spent :]}}
            self._tail = outputs.Tail(outs)
        if self._tail:
            self._tail.add(kept := output_from_msg(msg))
        elif kind == "stream":
            self._spent += outputs.add_text(outs, content)
            kept = outs[-1]
        else:
            self._spent += size
            kept = super().output(outs, msg, display_id, cell_index)
        if is_bar:
            self._bars[widget] = kept
        return kept


def execute(
    notebook: NotebookNode,
    output: Path,
    given: Mapping[str, str] | None = None,
    *,
    cwd: Path | None = None,
    deadline: float | None = None,
    kernel: str | None = None,
    progress: bool = False,
    relay: Relay | None = None,
    echo: Callable[[str], object] = lambda text: None,
) -> Outcome:
    """Run `notebook` until a cell fails or `deadline` seconds pass, saving it to `output` as it goes.

    The kernel is this Python's, unless `kernel` names another. `relay` passes signals on to it. `echo` is given the
    lines that the cells print, secrets included.
    """
    chosen = kernels.spec(kernel)
    if given and chosen.language.lower() != "python":
        raise CourseError(f"-p sets variables of Python, and the kernel {kernel} runs {chosen.language}.")
    applied = parameters.apply(notebook, given or {})
    notebook.metadata["papermill"] = {"parameters": inside.for_json(applied.values)}
    notebook.metadata.pop("widgets", None)  # of an earlier run
    results.begin(notebook)
    record = Record(notebook, output, progress, echo)
    # Sockets in a private folder: TCP ports collide and are open to other users. Socket paths must be short.
    with tempfile.TemporaryDirectory(prefix="gpucourse-kernel-", dir="/tmp") as sockets:
        end = math.inf if deadline is None else time.monotonic() + deadline
        manager = kernels.manager(chosen, Path(sockets))
        client = _Client(record, applied, end, relay, outputs.Log(echo), km=manager, startup_timeout=180)
        record.notebook_start()
        try:
            outcome = _run(client, cwd or Path.cwd(), deadline, relay.received if relay else [])
            ended = "stopped" if outcome.resumable else "failed" if outcome.failure else "completed"
            results.note(notebook, status=ended, failure=outcome.failure)
        finally:
            record.notebook_complete()
    return outcome


def _run(client: _Client, cwd: Path, deadline: float | None, signals: list[signal.Signals]) -> Outcome:
    resumable, cause, remark = False, None, Outcome.remark
    try:
        _run_cells(client, cwd)
    except _Exited:
        remark = f"Cell {client.current + 1} ended the notebook, with exit status 0."
    except CellExecutionError as error:
        # A notebook that does without the course says the same with sys.exit(75).
        exited = (error.ename, error.evalue) == ("SystemExit", str(STOPPED))
        resumable = exited or error.ename == "Stopped"  # which the workloads raise
        cause = "saved its work and stopped." if resumable else f"raised {error.ename}: {error.evalue}"
    except CellTimeoutError:
        cause = f"had not finished at the deadline of {deadline:g} s."
    except RuntimeError as error:
        if signal.SIGTERM in signals:
            cause = "was ended by SIGTERM, which Slurm sends at a time limit, a pre-emption or a scancel."
        elif not client.started:
            raise CourseError(f"The kernel did not start ({error}). Does its Python have ipykernel?") from None
        elif isinstance(error, DeadKernelError):
            cause = "lost its kernel, which crashed, ran out of memory or was stopped."
        else:
            raise
    if client.too_many_metrics:
        failure = (
            f"`metrics` holds over {inside.MAX_METRICS:,} characters, so it is not kept. Save large results as files."
        )
        return Outcome(client.nb, failure)
    if cause is None:
        return Outcome(client.nb, None, remark=remark)
    cells = client.nb.cells
    where = f"Cell {client.current + 1} ({cells[client.current].id})" if cells else "The notebook"
    return Outcome(client.nb, mask(f"{where} {cause}"), resumable)


def _run_cells(client: _Client, cwd: Path) -> None:
    # The kernel echoes its children's output, which the notebook has anyway. But its stderr also says why it crashed.
    reader, writer = os.pipe()
    copying = logs.copy(os.fdopen(reader, "rb"), 2)
    try:
        client.execute(cwd=str(cwd), cleanup_kc=True, stdout=subprocess.DEVNULL, stderr=writer)
    finally:
        os.close(writer)
        copying.join(logs.DRAIN_SECONDS)
