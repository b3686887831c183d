"""Builds the runner's parts and connects them to the service's signals and life cycle."""

from tidegate.basics.errors import CannotStart
from tidegate.model import subjects
from tidegate.model.code_questions import Question
from tidegate.model.state_requests import StateRequest
from tidegate.service.life_cycle import Service
from tidegate.store import streams
from tidegate.store.requester import Message
from tidegate.store.signals import Wake
from tidegate_runner.code_answers import CodeAnswers
from tidegate_runner.lanes.dispatcher import Dispatcher
from tidegate_runner.lanes.surroundings import Surroundings
from tidegate_runner.masks import Masks
from tidegate_runner.pool.codebase import Codebase
from tidegate_runner.pool.pool import Pool
from tidegate_runner.presence import Presence
from tidegate_runner.protocol import Printed


def set_up(service: Service) -> None:
    settings = service.settings
    if not settings.project.is_dir():
        raise CannotStart(f"the project folder {settings.project} does not exist")
    presence = Presence(service.log, settings.folder("runners"))
    codebase, masks = Codebase(settings.project, service.catalog), Masks(settings)

    def log_untied(line: Printed) -> None:
        masks.log_untied(service.catalog.current.secrets, line)

    pool = Pool(codebase, settings, presence.warden, presence.lock, log_untied)
    around = Surroundings(service, presence, pool, masks)
    dispatcher = Dispatcher(around)

    service.catalog.on_change = dispatcher.on_catalog
    answers = CodeAnswers(service, presence, codebase, masks)
    service.on_request(subjects.CODE, Question, answers.on_question)
    service.on_signal(subjects.WAKE, Wake, dispatcher.on_wake, queue="runners")
    service.on_signal(subjects.wake(presence.id), Wake, dispatcher.on_forwarded_wake)
    service.on_request(subjects.STATE, StateRequest, dispatcher.on_state_request, queue="runners")
    service.on_request(f"{subjects.STATE}.{presence.id}", StateRequest, dispatcher.on_state_request)
    cancels = subjects.stored(streams.RUNS, subjects.cancel("*"))
    service.on_signal(cancels, Message, dispatcher.on_cancel)
    service.when_ready(lambda: presence.beat(dispatcher.on_beat, dispatcher.on_lapse))
    service.when_ready(pool.maintain)
    service.when_ready(around.states.follow_forever)
    service.when_ready(dispatcher.sweep_forever)
    service.app.on_shutdown(dispatcher.wind_down)
    service.app.on_shutdown(service.cancel_jobs)
    service.app.on_shutdown(presence.leave)
