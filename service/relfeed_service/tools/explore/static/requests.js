// HTTP requests, and the queue that keeps them in the order of the user's actions.

const errorBanner = document.getElementById("error");

let lastTask = Promise.resolve();
let pendingTaskCount = 0;
let failureCount = 0;

export async function sendRequest(method, path, body) {
  const isFile = body instanceof Blob;
  const headers = { "Content-Type": isFile ? "application/octet-stream" : "application/json" };
  const response = await fetch(path, { method, headers, body: isFile ? body : JSON.stringify(body) }).catch(() => {
    throw new Error("relfeed explore does not respond. Is it still running?");
  });
  if (!response.ok) throw new Error(await response.text());
  return response.json();
}

// Runs `task` after all earlier tasks, and shows its error. Its argument says whether one of those failed meanwhile.
export function enqueueTask(task) {
  const initialFailureCount = failureCount;
  document.body.ariaBusy = ++pendingTaskCount > 0;
  lastTask = lastTask
    .then(() => task(failureCount > initialFailureCount))
    .catch((error) => {
      failureCount++;
      errorBanner.textContent = error.message;
      errorBanner.hidden = false;
    })
    .finally(() => (document.body.ariaBusy = --pendingTaskCount > 0));
}

// The same, for an action of the user, which also dismisses the previous error.
export function enqueueAction(task) {
  errorBanner.hidden = true;
  enqueueTask(task);
}

errorBanner.onclick = () => (errorBanner.hidden = true);
