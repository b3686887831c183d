"""Puts the runner together."""

from tidegate import streams, subjects
from tidegate.service import Service
from tidegate.settings import CannotStart
from tidegate_runner.code_answers import CodeAnswers
from tidegate_runner.codebase import Codebase
from tidegate_runner.dispatcher import Dispatcher
from tidegate_runner.masks import Masks
from tidegate_runner.pool import Pool
from tidegate_runner.presence import Presence


async def work(service: Service) -> None:
    settings = service.settings
    if not settings.project.is_dir():
        raise CannotStart(f"the project folder {settings.project} does not exist")
    presence = Presence(service.log, settings.folder("runners"))
    codebase, masks = Codebase(settings.project, service.catalog), Masks(settings)
    pool = Pool(codebase, settings.workers, presence.warden, presence.lock)
    dispatcher = Dispatcher(service, presence, pool, masks)

    service.catalog.on_change = dispatcher.on_catalog
    service.subscribe(subjects.CODE, CodeAnswers(service, presence, codebase, masks).on_question)
    service.subscribe(subjects.WAKE, dispatcher.on_wake, queue="runners")
    service.subscribe(subjects.stored(streams.RUNS, subjects.cancel("*")), dispatcher.on_cancel)
    service.when_ready(lambda: presence.beat(dispatcher.on_beat, dispatcher.on_lapse))
    service.when_ready(pool.maintain)
    service.when_ready(dispatcher.sweep_forever)

    await service.stopping.wait()
    await dispatcher.wind_down()
    service.cancel_jobs()
    await presence.leave()
