// A complete feedback loop from the proto alone: node loop.js HOST:PORT
import { randomUUID } from "node:crypto";
import { fileURLToPath } from "node:url";
import { promisify } from "node:util";
import grpc from "@grpc/grpc-js";
import protoLoader from "@grpc/proto-loader";

const proto = fileURLToPath(new URL("../../protos/relfeed/v1/relfeed.proto", import.meta.url));
const { FeedbackService } = grpc.loadPackageDefinition(protoLoader.loadSync(proto)).relfeed.v1;
const client = new FeedbackService(process.argv[2], grpc.credentials.createInsecure());
const callRpc = (rpc, request) => promisify(client[rpc]).call(client, request);

// Two rows of points. The query lies between them, and the upper one is relevant.
const ids = Array.from({ length: 200 }, (_, i) => `${i % 2 ? "upper" : "lower"}-${i}`);
const vectors = Float32Array.from(ids.flatMap((_, i) => [i / 50, i % 2 ? 0.3 : -0.3]));
const isRelevant = (id) => id.startsWith("upper");
const computePrecision = (ranking) => ranking.ids.strings.filter(isRelevant).length / ranking.ids.strings.length;

const { session } = await new Promise((resolve, reject) =>
  client
    .createSession((error, response) => (error ? reject(error) : resolve(response)))
    .end({
      requestId: randomUUID(),
      settings: { metric: "METRIC_EUCLIDEAN", query: { rows: 1, columns: 2, values: [2, 0] } },
      candidates: { ids: { strings: ids }, vectors: { rows: 200, columns: 2, data: Buffer.from(vectors.buffer) } },
    }),
);
const sessionId = session.id;
let { ranking } = await callRpc("rank", { sessionId, rank: { limit: 40 } });
let { questions } = await callRpc("selectInformative", { sessionId, select: { count: 5 } });
const before = computePrecision(ranking);

for (let round = 0; round < 3; round++) {
  const questionIds = questions.ids.strings;
  ({ questions, ranking } = await callRpc("submitFeedback", {
    sessionId,
    requestId: randomUUID(),
    feedback: {
      relevant: { strings: questionIds.filter(isRelevant) },
      irrelevant: { strings: questionIds.filter((id) => !isRelevant(id)) },
    },
    select: { count: 5 },
    rank: { limit: 40 },
  }));
}

const { state } = await callRpc("listFeedback", { sessionId });
await callRpc("deleteSession", { sessionId });
const reasonAfterDeletion = await callRpc("getSession", { sessionId }).catch((error) => error.metadata.get("relfeed-reason")[0]);
console.log(JSON.stringify({ before, after: computePrecision(ranking), labels: Number(state.labelCount), gone: reasonAfterDeletion }));
client.close();
