"""The commands that load every served model: serve and compile."""

from __future__ import annotations

from argparse import ArgumentParser, Namespace
from functools import partial
from typing import Any

from zerostream.core.errors import RequestError
from zerostream.frontends.cli.flags import Add, model_flags, use_flag
from zerostream.serving.catalogue import load_catalogue, served_models
from zerostream.serving.packages import open_store, publish
from zerostream.serving.precompile import precompile
from zerostream.serving.service import QUEUE, Service, checked_idle_seconds
from zerostream.weights.hub import Source
from zerostream.weights.seeded import SEEDED_MODELS
from zerostream.workloads.registry import WORKLOADS
from zerostream.workloads.text.spec import add_context_flag


def add_commands(add: Add) -> None:
    command = add("serve", "run the web app and the HTTP routes")
    _serve_flags(command)
    command.set_defaults(run=serve)

    build = add("compile", "build the AOTI packages and Triton kernels for this machine")
    _served_flags(build)
    use_flag(build, default="all; each subset is built")
    build.add_argument("--publish", metavar="OWNER/REPO", help="upload the packages to this hub repository")
    build.set_defaults(run=compile_packages)


def _served_flags(parser: ArgumentParser) -> None:
    model_flags(parser, "each tab's own; a checkpoint goes to the tab that it fits")
    served = "which tabs to serve, and with what (default: $ZEROSTREAM_MODELS, or all with their default models)"
    parser.add_argument("--models", metavar="NAME[=MODEL],...", help=served)
    packages = "a folder, or OWNER/REPO@REVISION (default: $ZEROSTREAM_PACKAGES, or the user's cache)"
    parser.add_argument("--packages", metavar="SOURCE", help=packages)


def _serve_flags(parser: ArgumentParser) -> None:
    _served_flags(parser)
    use_flag(parser)
    parser.add_argument("--temperature", type=float, metavar="T", help="like --seed, the page's first value")
    parser.add_argument("--host", help="default: 127.0.0.1")
    parser.add_argument("--port", type=int, help="default: 7860 or, with the page, the next that is free")
    parser.add_argument("--api-key", metavar="KEY", help="guard every route with it (default: $ZEROSTREAM_API_KEY)")
    origins = "let this web page, or a proxy at this address, use the server (default: $ZEROSTREAM_ALLOWED_ORIGINS)"
    parser.add_argument("--allow-origin", dest="allowed_origins", action="append", metavar="ORIGIN", help=origins)
    voices = "offer the saved voices in it over HTTP, by name (default: $ZEROSTREAM_VOICES)"
    parser.add_argument("--voices", metavar="FOLDER", help=voices)
    kernels = "the kernels for a request over HTTP that names none (default: auto, which on a GPU is batched)"
    parser.add_argument("--path", choices=("auto", "single", "batched"), help=kernels)
    add_context_flag(parser)
    parser.add_argument("--slots", type=int, metavar="N", help="the most requests that a workload runs at once")
    parser.add_argument("--queue", type=int, default=QUEUE, metavar="N", help=f"the most that wait (default: {QUEUE})")
    calls = "the most conversations and transcription sessions at once (default: 256)"
    parser.add_argument("--max-calls", type=int, metavar="N", help=calls)
    chat = "an OpenAI-style server at which conversations think (default: $ZEROSTREAM_CHAT_URL, or the text model)"
    parser.add_argument("--chat-url", metavar="URL", help=chat)
    parser.add_argument("--chat-model", metavar="NAME", help="the model to ask it for. Its key is $ZEROSTREAM_CHAT_KEY")
    idle = "free the GPU's memory after this long with no request; the next one loads its model again"
    parser.add_argument("--idle-unload", type=float, metavar="SECONDS", help=idle)
    drain = "how long running streams may go on after SIGTERM (default: 30)"
    parser.add_argument("--drain-seconds", type=float, metavar="S", help=drain)
    parser.add_argument("--no-page", action="store_true", help="serve only the HTTP routes, without Gradio")
    parser.add_argument("--replicas", type=int, metavar="N", help="serve the routes from N GPUs, with Ray Serve")
    parser.add_argument("--ray-address", metavar="HOST:PORT", help="put the replicas on this Ray cluster")


def serve(args: Namespace) -> None:
    from zerostream.frontends import http, ray_serve
    from zerostream.frontends.http.voices import saved_voices
    from zerostream.pipelines.conversation.thinking import ChatServer

    names = ("api_key", "voices", "use", "path", "drain_seconds", "allowed_origins", "max_calls")
    chosen = {name: getattr(args, name) for name in names}
    chosen["chat_server"] = ChatServer.of(args.chat_url, args.chat_model)
    settings = http.Settings(**{name: value for name, value in chosen.items() if value is not None})
    if args.ray_address and args.replicas is None:
        raise RequestError("--ray-address needs --replicas.")
    if (args.no_page or args.replicas) and (args.seed, args.temperature) != (None, None):
        raise RequestError("--seed and --temperature set the page's first values, and there is no page.")
    if not args.ray_address:
        saved_voices(settings.voices)  # a mistake here should not wait for the models
    limits: dict[str, Any] = {
        "slots": args.slots,
        "queue": args.queue,
        "idle_unload": checked_idle_seconds(args.idle_unload),
    }
    models = _models(args)
    if args.replicas is not None:
        make = partial(_service, models, args.dtype, args.packages, limits)
        return ray_serve.run(make, settings, args.replicas, args.ray_address, args.host, args.port)
    if args.no_page:
        with http.listen(args.host, args.port) as listener:  # a port that is taken should not wait for the models
            service = _service(models, args.dtype, args.packages, limits)
            return http.run(http.Api(service, settings), listener)

    from zerostream.frontends import page

    catalogue = load_catalogue(models)
    service = Service(catalogue.workloads, args.dtype, open_store(args.packages), **limits)
    presets = page.Presets(args.use, args.seed, args.temperature)
    page.serve(catalogue, service, presets, settings=settings, server_name=args.host, server_port=args.port)


def _service(models: dict[str, str | None], dtype: str | None, packages: str | None, limits: dict[str, Any]) -> Service:
    return Service(load_catalogue(models).workloads, dtype, open_store(packages), **limits)


def compile_packages(args: Namespace) -> int:
    store = open_store(args.packages)
    service = Service(load_catalogue(_models(args)).workloads, args.dtype, store)
    if not precompile(service.workloads, service.run, args.use):
        return 1
    print(publish(store, args.publish) if args.publish else store.folder)
    return 0


def _models(args: Namespace) -> dict[str, str | None]:
    shared = dict.fromkeys(_tabs_for(args.model), args.model)
    return {name: model or shared.get(name) for name, model in served_models(args.models).items()}


def _tabs_for(model: str | None) -> list[str]:
    if model is None or model in SEEDED_MODELS:
        return list(WORKLOADS)
    folder = Source.parse(model, {}).fetch(["config.json"])
    # Text takes any transformers model, to say why it cannot run it, so it is asked last.
    for name in sorted(WORKLOADS, key=lambda name: name == "text"):
        if WORKLOADS[name].fits(folder):
            return [name]
    raise RequestError(f"Cannot tell what kind of model {model} is. Name its tab, as in --models video={model}.")
