// HTTP client for the service. The API key is stored only in this module's memory.

const TIMEOUT_MILLISECONDS = 10_000;
const authHeaders = {};

/** An HTTP error response. `status` is its status code, and `message` is the `detail` of its JSON body. */
export class HttpError extends Error {
  constructor(status, detail) {
    super(detail);
    this.status = status;
  }
}

/** Send `apiKey` as the bearer token of all later requests. */
export function setApiKey(apiKey) {
  // A header value is a byte string, so pass each UTF-8 byte as one character.
  const byteString = String.fromCharCode(...new TextEncoder().encode(apiKey.trim()));
  authHeaders.Authorization = `Bearer ${byteString}`;
}

export const hasApiKey = () => "Authorization" in authHeaders;

/** Send a request and return its parsed JSON body. Throw an `HttpError` unless the status code is 2xx. */
async function fetchJson(path, options) {
  const response = await fetch(path, { ...options, signal: AbortSignal.timeout(TIMEOUT_MILLISECONDS) });
  if (response.ok) return response.json();
  const { detail } = await response.json().catch(() => ({})); // A proxy's error page is not JSON.
  throw new HttpError(response.status, detail ?? `The response had status ${response.status}.`);
}

/** Call GET /overview. `span` is the length of the timeline: "5m", "1h", "1d" or "30d". */
export const fetchOverview = (span) => fetchJson(`overview?span=${span}`, { headers: authHeaders });

/** Call POST /draws with `request`, an object with `context` and `candidates`. */
export const fetchDraws = (request) =>
  fetchJson("draws", {
    method: "POST",
    headers: { ...authHeaders, "Content-Type": "application/json" },
    body: JSON.stringify(request),
  });
