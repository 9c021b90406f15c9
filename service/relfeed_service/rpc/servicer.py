"""The RPCs of one tenant, for every transport. Each parses, calls a service, and converts."""

import itertools
import time
from collections.abc import Iterator
from contextlib import contextmanager

from relfeed import _conversion
from relfeed.v1 import relfeed_pb2 as pb
from relfeed_service.domain.feedback import FeedbackRound
from relfeed_service.domain.recall import check_recall
from relfeed_service.rpc import history, requests, responses
from relfeed_service.rpc.export import export_session
from relfeed_service.services.ingestion import Upload
from relfeed_service.services.opening import OpeningRequest
from relfeed_service.services.queries import RankOptions
from relfeed_service.services.runtime import TenantServices
from relfeed_service.storage.spool import VectorSpool

_MAX_PAGE_ITEMS = responses.PAGE_BYTES // responses.ITEM_OVERHEAD_BYTES
_MAX_RANK_LIMIT = 2**32 - 1
_MAX_RELEVANT_IDS = 1000
_DEFAULT_RECALL_TARGET = _DEFAULT_RECALL_CONFIDENCE = 0.95

type _SessionUpload = pb.CreateSessionRequest | pb.AddCandidatesRequest
type _CollectionUpload = pb.CreateCollectionRequest | pb.UpsertItemsRequest


class FeedbackServicer:
    def __init__(self, services: TenantServices) -> None:
        self._sessions = services.sessions
        self._rounds = services.rounds
        self._collections = services.collections
        self._limits, self._files = services.context.limits, services.context.files

    def CreateSession(self, stream: Iterator[pb.CreateSessionRequest]) -> pb.CreateSessionResponse:
        first = next(messages := requests.require_complete_stream(stream))
        session_id = self._sessions.choose_session_id(first.request_id, first.session_id)
        opening, response = self._parse_opening(first.settings), pb.CreateSessionResponse()
        with self._receive_upload(first, messages, is_import=bool(first.session_id)) as (upload, rounds):
            summary = self._sessions.create_session(session_id, first.request_id, opening, upload, rounds)
        responses.fill_session(summary, response.session)
        return response

    def GetSession(self, request: pb.GetSessionRequest) -> pb.GetSessionResponse:
        response = pb.GetSessionResponse()
        responses.fill_session(self._sessions.get_session(request.session_id)[1], response.session)
        return response

    def ListSessions(self, request: pb.ListSessionsRequest) -> pb.ListSessionsResponse:
        summaries, next_token = self._sessions.list_sessions(request.page_size, request.page_token)
        response = pb.ListSessionsResponse(next_page_token=next_token)
        for summary in summaries:
            responses.fill_session(summary, response.sessions.add())
        return response

    def DeleteSession(self, request: pb.DeleteSessionRequest) -> pb.DeleteSessionResponse:
        self._sessions.delete_session(request.session_id)
        return pb.DeleteSessionResponse()

    def ExportSession(self, request: pb.ExportSessionRequest) -> Iterator[pb.ExportSessionResponse]:
        session, _ = self._sessions.get_session(request.session_id, with_vectors=True)
        return (pb.ExportSessionResponse(part=message) for message in export_session(session))

    def AddCandidates(self, stream: Iterator[pb.AddCandidatesRequest]) -> pb.AddCandidatesResponse:
        first = next(messages := requests.require_complete_stream(stream))
        with self._receive_upload(first, messages) as (upload, rounds):
            status, record = self._sessions.add_candidates(first.session_id, first.request_id, upload, rounds)
        response = pb.AddCandidatesResponse(added=record.result_count)
        responses.fill_state(status, response.state)
        if record.first_generated_id is not None:
            responses.fill_id(record.first_generated_id, response.first_generated_id)
        return response

    def RemoveCandidates(self, request: pb.RemoveCandidatesRequest) -> pb.RemoveCandidatesResponse:
        ids = _conversion.unpack_ids(request.ids)
        status, removed_count = self._sessions.remove_candidates(request.session_id, request.request_id, ids)
        response = pb.RemoveCandidatesResponse(removed_count=removed_count)
        responses.fill_state(status, response.state)
        return response

    def LookUpCandidates(self, request: pb.LookUpCandidatesRequest) -> pb.LookUpCandidatesResponse:
        session, summary = self._sessions.get_session(request.session_id)
        relevant_serials = session.history.list_relevant_serials()
        latest_serials = relevant_serials[
            max(len(relevant_serials) - min(request.relevant_limit, _MAX_RELEVANT_IDS), 0) :
        ]
        response = pb.LookUpCandidatesResponse(relevant_count=len(relevant_serials))
        _conversion.pack_ids(
            session.pool.select_new_ids(_conversion.unpack_ids(request.ids)), response.new_ids
        )
        _conversion.pack_ids(session.pool.items.get_serial_ids(latest_serials), response.relevant_ids)
        responses.fill_state(summary.status, response.state)
        return response

    def SelectInformative(self, request: pb.SelectInformativeRequest) -> pb.SelectInformativeResponse:
        result = self._rounds.run_round(
            request.session_id, select=requests.parse_select_options(request.select)
        )
        return responses.fill_round(result, pb.SelectInformativeResponse())

    def SubmitFeedback(self, request: pb.SubmitFeedbackRequest) -> pb.SubmitFeedbackResponse:
        result = self._rounds.run_round(
            request.session_id,
            request.request_id,
            requests.parse_feedback(request.feedback),
            requests.parse_select_options(request.select) if request.HasField("select") else None,
            requests.parse_rank_options(request.rank, _MAX_PAGE_ITEMS) if request.HasField("rank") else None,
        )
        return responses.fill_round(result, pb.SubmitFeedbackResponse())

    def Rank(self, request: pb.RankRequest) -> pb.RankResponse:
        result = self._rounds.run_round(
            request.session_id, rank=requests.parse_rank_options(request.rank, _MAX_PAGE_ITEMS)
        )
        return responses.fill_round(result, pb.RankResponse())

    def ListFeedback(self, request: pb.ListFeedbackRequest) -> pb.ListFeedbackResponse:
        session, summary = self._sessions.get_session(request.session_id)
        events, next_token = history.read_page(
            session, session.history.list_label_indices(), request.page_token
        )
        response = pb.ListFeedbackResponse(
            feedback=history.build_label_messages(events), next_page_token=next_token
        )
        responses.fill_state(summary.status, response.state)
        return response

    def ListFeedbackEvents(self, request: pb.ListFeedbackEventsRequest) -> pb.ListFeedbackEventsResponse:
        session, summary = self._sessions.get_session(request.session_id)
        indices = session.history.list_disagreement_indices() if request.disagreements_only else None
        events, next_token = history.read_page(session, indices, request.page_token)
        response = pb.ListFeedbackEventsResponse(next_page_token=next_token)
        for event in events:
            history.fill_event(event, response.events.add())
        responses.fill_state(summary.status, response.state)
        return response

    def CheckRecall(self, request: pb.CheckRecallRequest) -> pb.CheckRecallResponse:
        session, summary = self._sessions.get_session(request.session_id)
        target = request.target if request.HasField("target") else _DEFAULT_RECALL_TARGET
        confidence = request.confidence if request.HasField("confidence") else _DEFAULT_RECALL_CONFIDENCE
        response = pb.CheckRecallResponse()
        responses.fill_recall(check_recall(session, target, confidence, time.time()), response)
        responses.fill_state(summary.status, response.state)
        return response

    def ScoreVectors(self, request: pb.ScoreVectorsRequest) -> pb.ScoreVectorsResponse:
        vectors = requests.parse_vectors(request.vectors, request.named_vectors, "vectors")
        status, scores, probabilities = self._rounds.score_vectors(request.session_id, vectors)
        response = pb.ScoreVectorsResponse(scores=scores.tolist())
        if probabilities is not None:
            response.probabilities.extend(probabilities.tolist())
        responses.fill_state(status, response.state)
        return response

    def Rerank(self, request: pb.RerankRequest) -> pb.RerankResponse:
        opening, upload = self._parse_opening(request.settings), Upload(VectorSpool(None), self._limits)
        upload.add_message(requests.parse_items(request.candidates))
        feedback = requests.parse_feedback(request.feedback)
        rank = RankOptions(_MAX_RANK_LIMIT, include_labeled=True)
        questions, ranking = self._rounds.rerank_items(
            opening,
            upload,
            [feedback] if feedback else [],
            requests.parse_select_options(request.select) if request.HasField("select") else None,
            requests.parse_rank_options(request.rank, _MAX_RANK_LIMIT) if request.HasField("rank") else rank,
        )
        response = pb.RerankResponse()
        responses.fill_ranking(ranking, response.ranking, is_paged=False)
        if questions:
            responses.fill_questions(questions, response.questions)
        return response

    def CreateCollection(self, stream: Iterator[pb.CreateCollectionRequest]) -> pb.CreateCollectionResponse:
        first = next(messages := requests.require_complete_stream(stream))
        response = pb.CreateCollectionResponse()
        self._collections.check_new_collection(first.name, first.request_id)
        with self._receive_upload(first, messages) as (upload, _):
            collection = self._collections.create_collection(first.name, first.request_id, upload)
        responses.fill_collection(collection, response.collection)
        return response

    def UpsertItems(self, stream: Iterator[pb.UpsertItemsRequest]) -> pb.UpsertItemsResponse:
        first = next(messages := requests.require_complete_stream(stream))
        self._collections.get_collection(first.name)  # so that the caller doesn't upload in vain
        with self._receive_upload(first, messages) as (upload, _):
            collection, added_count = self._collections.upsert_items(first.name, first.request_id, upload)
        response = pb.UpsertItemsResponse(added_count=added_count)
        responses.fill_collection(collection, response.collection)
        return response

    def RemoveItems(self, request: pb.RemoveItemsRequest) -> pb.RemoveItemsResponse:
        ids = _conversion.unpack_ids(request.ids)
        collection, removed_count = self._collections.remove_items(request.name, request.request_id, ids)
        response = pb.RemoveItemsResponse(removed_count=removed_count)
        responses.fill_collection(collection, response.collection)
        return response

    def GetCollection(self, request: pb.GetCollectionRequest) -> pb.GetCollectionResponse:
        response = pb.GetCollectionResponse()
        responses.fill_collection(self._collections.get_collection(request.name), response.collection)
        return response

    def ListCollections(self, request: pb.ListCollectionsRequest) -> pb.ListCollectionsResponse:
        collections, next_token = self._collections.list_collections(request.page_size, request.page_token)
        response = pb.ListCollectionsResponse(next_page_token=next_token)
        for collection in collections:
            responses.fill_collection(collection, response.collections.add())
        return response

    def DeleteCollection(self, request: pb.DeleteCollectionRequest) -> pb.DeleteCollectionResponse:
        self._collections.delete_collection(request.name)
        return pb.DeleteCollectionResponse()

    def _parse_opening(self, message: pb.SessionSettings) -> OpeningRequest:
        opening = requests.parse_opening(message)
        opening.settings.check_limits(len(opening.query_ids), self._limits)
        return opening

    @contextmanager
    def _receive_upload[M: _SessionUpload | _CollectionUpload](
        self, first: M, later_messages: Iterator[M], is_import: bool = False
    ) -> Iterator[tuple[Upload, list[FeedbackRound]]]:
        with VectorSpool(self._files) as spool:
            upload = Upload(spool, self._limits, first.item_count)
            rounds = list[FeedbackRound]()
            feedback_bytes = 0
            for message in itertools.chain([first], later_messages):
                if isinstance(message, pb.CreateCollectionRequest | pb.UpsertItemsRequest):
                    upload.add_message(requests.parse_items(message.items))
                    continue
                upload.add_message(requests.parse_items(message.candidates))
                feedback_bytes += sum(feedback.ByteSize() for feedback in message.feedback)
                self._limits.check_log_bytes(feedback_bytes)
                rounds += filter(
                    None, (requests.parse_feedback(feedback, is_import) for feedback in message.feedback)
                )
            yield upload, rounds
