"""Runs one implementation of each operation on both the sync and the async client.

An operation is a generator. It yields each call that may block, and is sent the call's result, or has its
exception thrown in. `make_sync_method` and `make_async_method` turn an operation into a method.
"""

import asyncio
import functools
import inspect
from collections.abc import Callable, Coroutine, Generator
from dataclasses import dataclass
from typing import Any, Protocol


class Call(Protocol):
    def run_sync(self) -> Any: ...
    async def run_async(self) -> Any: ...


type Operation[T] = Generator[Call, Any, T]


@dataclass(frozen=True)
class FunctionCall:
    """A call to local code, such as a judge or a source. The async client runs a blocking one in a thread."""

    function: Callable[..., Any]
    arguments: tuple[Any, ...]

    def run_sync(self) -> Any:
        result = self.function(*self.arguments)
        if inspect.iscoroutine(result):
            result.close()
            raise TypeError("it returned a coroutine, which requires AsyncClient")
        return result

    async def run_async(self) -> Any:
        if is_async_callable(self.function):
            return await self.function(*self.arguments)
        result = await asyncio.to_thread(self.function, *self.arguments)
        return await result if inspect.isawaitable(result) else result


def is_async_callable(function: object) -> bool:
    return inspect.iscoroutinefunction(function) or inspect.iscoroutinefunction(type(function).__call__)


def make_sync_method[**P, T](start_operation: Callable[P, Operation[T]]) -> Callable[P, T]:
    def run_operation(*args: P.args, **kwargs: P.kwargs) -> Any:
        operation = start_operation(*args, **kwargs)
        try:
            call = next(operation)
            while True:
                try:
                    result = call.run_sync()
                except BaseException as error:
                    call = operation.throw(error)
                else:
                    call = operation.send(result)
        except StopIteration as stop:
            return stop.value

    return _copy_signature(start_operation, run_operation)


def make_async_method[**P, T](
    start_operation: Callable[P, Operation[T]],
) -> Callable[P, Coroutine[Any, Any, T]]:
    async def run_operation(*args: P.args, **kwargs: P.kwargs) -> Any:
        operation = start_operation(*args, **kwargs)
        try:
            call = next(operation)
            while True:
                try:
                    result = await call.run_async()
                except BaseException as error:
                    call = operation.throw(error)
                else:
                    call = operation.send(result)
        except StopIteration as stop:
            return stop.value

    return _copy_signature(start_operation, run_operation)


def _copy_signature[F: Callable[..., Any]](start_operation: Callable[..., Any], method: F) -> F:
    functools.update_wrapper(method, start_operation)
    method.__name__ = start_operation.__name__.removeprefix("_")
    return method
