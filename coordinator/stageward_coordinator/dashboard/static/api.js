// The token goes in a header that only this origin's code can set, so no other site can make the browser act.

export class SignedOut extends Error {}
export class Refused extends Error {}

export const token = {
  get: () => localStorage.getItem("token"),
  set: (value) => localStorage.setItem("token", value),
  forget: () => localStorage.removeItem("token"),
};

export async function api(route, method = "GET") {
  if (!/^[ -~]+$/.test(token.get() ?? "")) throw new SignedOut();
  const response = await fetch(`/api/v1/${route}`, {
    method,
    headers: { Authorization: `Bearer ${token.get()}` },
    signal: AbortSignal.timeout(3000),
  });
  if (response.ok) return response.json();
  if (response.status === 401 || (response.status === 403 && method === "GET")) throw new SignedOut();
  const { error } = await response.json();
  throw response.status < 500 ? new Refused(error.message) : new Error(error.message);
}
